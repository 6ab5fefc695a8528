/* The arithmetic of a compact classifier, in float32. It is the same for every model.
 *
 * An export puts the model's constants at the line that is marked below. The formulas are those of
 * fastcl/analytic/compact, which explains them.
 */
#include <math.h>

#include "model.h"

#define TAPS 9
#define NUMBERS_IN_WAVE 4
#define LARGEST_VALUE 1e18f /* Its square still fits a float. */
#define WILDEST_COLUMN 1e12f
#define TERMS_OF_LEVERAGE 20
#define MOST_LEVERAGE 0.99999f /* At 1, nothing would be left of the factor. */

enum { SLOPE, PATTERN, OUTLINE, LEVEL, PLAIN, DIRECTION, NUMBERS };

typedef struct {
  float origin, scale;   /* They bring it to the units in which the penalty is 1. */
  float slope, offset;   /* of a filter's ramp. For a wave, the slope is its height. */
  uint16_t source;       /* its filter, its wave, or its place among the plain numbers */
  uint8_t kind, variant; /* 1 for a sine, and for a ramp that is weighed by position */
} column;

#if MODEL_IS_SEQUENCE
typedef struct {
  float mix[MODEL_CHANNELS], taps[TAPS];
  uint16_t dilation, window;
  uint16_t cap; /* the filter whose output it may not exceed, which may be itself */
} filter;
#endif

/* The constants go here. */

static float smaller(float a, float b) { return a < b ? a : b; }
static float larger(float a, float b) { return a > b ? a : b; }
static float within(float x, float low, float high) { return smaller(larger(x, low), high); }

static float dot(const float* a, const float* b, int count) {
  float sum = 0;
  for (int i = 0; i < count; i++) sum += a[i] * b[i];
  return sum;
}

/* The random weights of waves are IEEE's numbers of 16 bits. */
static float of_half(uint16_t half) {
  const uint32_t exponent = (half >> 10) & 31u, fraction = half & 1023u;
  const float whole = exponent ? (float)(fraction + 1024u) * (float)((uint32_t)1 << exponent)
                               : (float)(2u * fraction);
  return whole * (half & 0x8000u ? -1.0f : 1.0f) * (1.0f / 33554432.0f);
}

static float dot_with_halves(const float* values, const uint16_t* halves, int count) {
  float sum = 0;
  for (int i = 0; i < count; i++) sum += values[i] * of_half(halves[i]);
  return sum;
}

/* It neither overflows nor underflows where the result does not. */
static float length_of(const float* values, int count) {
  float peak = SMALLEST, squares = 0;
  for (int i = 0; i < count; i++) peak = larger(peak, fabsf(values[i]));
  for (int i = 0; i < count; i++) squares += (values[i] / peak) * (values[i] / peak);
  return peak * sqrtf(squares);
}

static float wave_of(const column* c, float angle) {
  return c->slope * (c->variant ? sinf(angle) : cosf(angle));
}

/* The window has the user's order of channels, and the constants have the model's. */
static float value_at(const float* window, int step, int channel) {
  return window[step * MODEL_CHANNELS + ORDER[channel]];
}

#if MODEL_IS_SEQUENCE
/* ----- The columns of a sequence ----- */

/* The rows of the summary. Deviations, roughness and sizes are logarithms. */
enum { MEAN, DEVIATION, ROUGHNESS, EXTREMES = 5, SIZES = 7, LOG_LENGTH = 10 };

/* A window that is measured against itself. Values count from the first frame, so that an offset
 * costs them no digits. */
typedef struct {
  const float* window;
  float summary[LOG_LENGTH * MODEL_CHANNELS + 1];
  float shifts[MODEL_CHANNELS]; /* the mean, less the first value */
  float deviations[MODEL_CHANNELS];
  float slope_gains[MODEL_CHANNELS]; /* They bring each channel's differences to a size of 1. */
  float gains[MODEL_CHANNELS];       /* These and the levels bring all channels to one scale. */
  float levels[MODEL_CHANNELS];
  float powers[MODEL_CHANNELS]; /* as shares of what all channels have */
} measured;

static float hypotenuse(float a, float b) {
  const float sides[2] = {a, b};
  return length_of(sides, 2);
}

static float centred_at(const measured* m, int step, int d) {
  return (value_at(m->window, step, d) - value_at(m->window, 0, d)) - m->shifts[d];
}

static float* row_of(measured* m, int row) { return m->summary + row * MODEL_CHANNELS; }

/* How far a channel moves in `lag` steps, or in half of a shorter window. */
static float roughness(const float* x, int lag) {
  const int steps = lag < MODEL_STEPS / 2 ? lag : MODEL_STEPS / 2;
  float total = 0;
  for (int t = steps; t < MODEL_STEPS; t++) total += fabsf(x[t] - x[t - steps]);
  return logf(total / (float)(MODEL_STEPS - steps) + SMOOTHEST);
}

/* `x` is room for one channel. */
static void measure_channel(measured* m, int d, float* x) {
  const float root_of_steps = sqrtf(MODEL_STEPS);
  float total = 0, lowest = 0, highest = 0;
  m->shifts[d] = 0;
  for (int t = 0; t < MODEL_STEPS; t++) total += centred_at(m, t, d);
  m->shifts[d] = total / MODEL_STEPS;
  for (int t = 0; t < MODEL_STEPS; t++) x[t] = centred_at(m, t, d);

  const float mean = value_at(m->window, 0, d) + m->shifts[d];
  const float least = ROUNDING * fabsf(mean) + SMALLEST;
  const float deviation = larger(length_of(x, MODEL_STEPS) / root_of_steps, least);
  const float gain = deviation > least ? 1 / deviation : 0;
  for (int t = 0; t < MODEL_STEPS; t++) {
    x[t] *= gain;
    lowest = smaller(lowest, x[t]);
    highest = larger(highest, x[t]);
  }

  const float marks[3] = {lowest, highest, 0};
  row_of(m, MEAN)[d] = mean;
  row_of(m, DEVIATION)[d] = logf(deviation);
  row_of(m, EXTREMES)[d] = lowest;
  row_of(m, EXTREMES + 1)[d] = highest;
  for (int i = 0; i < 3; i++) {
    row_of(m, ROUGHNESS + i)[d] = roughness(x, LAGS[i]);
    row_of(m, SIZES + i)[d] = logf(hypotenuse(mean + marks[i] * deviation, deviation / 2));
  }

  for (int t = 0; t < MODEL_STEPS; t++) x[t] = t + 1 < MODEL_STEPS ? x[t + 1] - x[t] : 0;
  m->slope_gains[d] = gain / larger(length_of(x, MODEL_STEPS) / root_of_steps, SMALLEST);
  m->deviations[d] = deviation;
  m->gains[d] = gain;
}

static void measure(measured* m, const float* window, float* room) {
  m->window = window;
  for (int d = 0; d < MODEL_CHANNELS; d++) measure_channel(m, d, room);
  *row_of(m, LOG_LENGTH) = logf(MODEL_STEPS);

  const float root_of_channels = sqrtf(MODEL_CHANNELS);
  const float swing = length_of(m->deviations, MODEL_CHANNELS) / root_of_channels;
  const float size = hypotenuse(length_of(m->summary, MODEL_CHANNELS) / root_of_channels, swing);
  for (int d = 0; d < MODEL_CHANNELS; d++) {
    const float relative = m->deviations[d] / size;
    m->levels[d] = row_of(m, MEAN)[d] / size;
    m->gains[d] *= hypotenuse(relative, LEAST_SWING * m->deviations[d] / swing);
    m->powers[d] = m->levels[d] * m->levels[d] + relative * relative + SMALLEST;
  }
}

/* A filter's mix of the channels, or for a SLOPE that of their differences. */
static void mix(const measured* m, const filter* f, int kind, float* mixed) {
  const float level = kind == SLOPE ? 0 : dot(f->mix, m->levels, MODEL_CHANNELS);
  for (int t = 0; t < MODEL_STEPS; t++) mixed[t] = level;
  for (int d = 0; d < MODEL_CHANNELS; d++) {
    const float gain = f->mix[d] * (kind == SLOPE ? m->slope_gains[d] : m->gains[d]);
    const float* x = m->window + ORDER[d];
    if (!(fabsf(gain) > 0)) continue; /* Most filters read one channel. */
    if (kind == SLOPE) {
      for (int t = 0; t + 1 < MODEL_STEPS; t++)
        mixed[t] += gain * (x[(t + 1) * MODEL_CHANNELS] - x[t * MODEL_CHANNELS]);
    } else {
      const float first = x[0], shift = m->shifts[d];
      for (int t = 0; t < MODEL_STEPS; t++)
        mixed[t] += gain * ((x[t * MODEL_CHANNELS] - first) - shift);
    }
  }
}

/* With zeros beyond both ends. */
static void average(const float* x, int window, float* averages) {
  const int before = window / 2, after = window - before - 1;
  const float share = 1 / (float)window;
  float sum = 0;
  for (int t = 0; t < after && t < MODEL_STEPS; t++) sum += x[t];
  for (int t = 0; t < MODEL_STEPS; t++) {
    if (t + after < MODEL_STEPS) sum += x[t + after];
    averages[t] = sum * share;
    if (t >= before) sum -= x[t - before];
  }
}

static void convolve(const measured* m, const filter* f, int kind, float* y, float* room) {
  mix(m, f, kind, f->window > 1 ? y : room);
  if (f->window > 1) average(y, f->window, room);
  for (int t = 0; t < MODEL_STEPS; t++) y[t] = 0;
  for (int tap = 0; tap < TAPS; tap++) {
    const int gap = (tap - TAPS / 2) * f->dilation;
    const int end = gap > 0 ? MODEL_STEPS - gap : MODEL_STEPS;
    const float weight = f->taps[tap];
    for (int t = gap < 0 ? -gap : 0; t < end; t++) y[t] += weight * room[t + gap];
  }
}

typedef struct {
  int held; /* the filter whose output is in y, or -1 */
  float y[MODEL_STEPS], uncapped[MODEL_STEPS], room[MODEL_STEPS];
} outputs;

/* A filter's columns are adjacent, and follow those of its cap. So none is computed twice. */
static const float* output_of(const measured* m, const column* c, outputs* o) {
  const filter* f = &FILTERS[c->source];
  if (o->held == c->source) return o->y;
  if (o->held != f->cap) convolve(m, &FILTERS[f->cap], c->kind, o->y, o->room);
  if (c->source != f->cap) {
    convolve(m, f, c->kind, o->uncapped, o->room);
    for (int t = 0; t < MODEL_STEPS; t++) o->y[t] = smaller(o->y[t], o->uncapped[t]);
  }
  o->held = c->source;
  return o->y;
}

/* How often the output is above a threshold, or whether early or late. */
static float pooled(const column* c, const float* y) {
  float total = 0, earlier = 0;
  for (int t = 0; t < MODEL_STEPS; t++) {
    const float above = y[t] * c->slope + c->offset;
    earlier += total;
    if (above > 0) total += smaller(above, 1);
  }
  /* `earlier` counts each step once for every step after it. */
  return (c->variant ? total - (2 * earlier + total) / MODEL_STEPS : total) / MODEL_STEPS;
}

/* The first terms of each channel's cosine transform, by Chebyshev's recurrence. */
static void outline_of(const measured* m, float* outline) {
  for (int i = 0; i < TERMS * MODEL_CHANNELS; i++) outline[i] = 0;
  for (int t = 0; t < MODEL_STEPS; t++) {
    const float first = cosf(3.14159265f * ((float)t + 0.5f) / MODEL_STEPS);
    float x[MODEL_CHANNELS], cosine = 1, last = first;
    for (int d = 0; d < MODEL_CHANNELS; d++)
      x[d] = (m->levels[d] + centred_at(m, t, d) * m->gains[d]) / MODEL_STEPS;
    for (int term = 0; term < TERMS; term++) {
      const float next = 2 * first * cosine - last;
      for (int d = 0; d < MODEL_CHANNELS; d++) outline[term * MODEL_CHANNELS + d] += cosine * x[d];
      last = cosine;
      cosine = next;
    }
  }
}

/* A wave's weights are those on the means, on their powers, and on the rest of the summary. */
static float angle_of_levels(const measured* m, const uint16_t* weights) {
  const int D = MODEL_CHANNELS;
  const float along = dot_with_halves(m->levels, weights, D);
  const float power = dot_with_halves(m->powers, weights + D, D);
  const int spreads = (LOG_LENGTH - DEVIATION) * D + 1;
  return along / sqrtf(power) + dot_with_halves(m->summary + D, weights + 2 * D, spreads);
}

static float plain_from_origin(const measured* m, const column* c) {
  if (c->source >= MODEL_CHANNELS) return m->summary[c->source] - c->origin;
  return (value_at(m->window, 0, c->source) - c->origin) + m->shifts[c->source];
}

static void columns_from_origin(const float* window, float* z) {
  measured m;
  outputs o;
  float outline[TERMS * MODEL_CHANNELS];
  measure(&m, window, o.room);
  outline_of(&m, outline);
  o.held = -1;
  for (int i = 0; i < MODEL_COLUMNS; i++) {
    const column* c = &COLUMNS[i];
    if (c->kind == PLAIN) {
      z[i] = plain_from_origin(&m, c);
    } else if (c->kind == LEVEL) {
      z[i] = wave_of(c, angle_of_levels(&m, LEVEL_WAVES[c->source])) - c->origin;
    } else if (c->kind == OUTLINE) {
      const uint16_t* weights = OUTLINE_WAVES[c->source];
      z[i] = wave_of(c, dot_with_halves(outline, weights, TERMS * MODEL_CHANNELS)) - c->origin;
    } else {
      z[i] = pooled(c, output_of(&m, c, &o)) - c->origin;
    }
  }
}

#else
/* ----- The columns of a vector ----- */

/* A wave's numbers are followed by its weights on their logarithms, and on their signs. */
static float angle_of_numbers(const float* unit, const uint16_t* wave) {
  float angle = 0;
  for (int i = 0; i < NUMBERS_IN_WAVE; i++) {
    const float x = unit[wave[i]], sign = x > 0 ? 1.0f : x < 0 ? -1.0f : 0.0f;
    angle +=
        of_half(wave[NUMBERS_IN_WAVE + i]) * (logf(fabsf(x) + NEGLIGIBLE) + unit[MODEL_CHANNELS]);
    angle += of_half(wave[2 * NUMBERS_IN_WAVE + i]) * sign;
  }
  return angle;
}

static void columns_from_origin(const float* window, float* z) {
  float unit[MODEL_CHANNELS + 1]; /* the direction, and the logarithm of the length */
  const float length = length_of(window, MODEL_CHANNELS) + SMALLEST;
  for (int d = 0; d < MODEL_CHANNELS; d++) unit[d] = value_at(window, 0, d) / length;
  unit[MODEL_CHANNELS] = logf(length);
  for (int i = 0; i < MODEL_COLUMNS; i++) {
    const column* c = &COLUMNS[i];
    if (c->kind == PLAIN) {
      z[i] = value_at(window, 0, c->source);
    } else if (c->kind == NUMBERS) {
      z[i] = wave_of(c, angle_of_numbers(unit, NUMBER_WAVES[c->source]));
    } else {
      z[i] = wave_of(c, dot_with_halves(unit, DIRECTION_WAVES[c->source], MODEL_CHANNELS + 1));
    }
    z[i] -= c->origin;
  }
}

#endif

static int are_within(const float* values, int count, float limit) {
  for (int i = 0; i < count; i++)
    if (!(fabsf(values[i]) <= limit)) return 0; /* No NaN passes. */
  return 1;
}

static int columns_of(const float* window, float* z) {
  if (!are_within(window, MODEL_STEPS * MODEL_CHANNELS, LARGEST_VALUE)) return MODEL_BAD_WINDOW;
  columns_from_origin(window, z);
  for (int i = 0; i < MODEL_COLUMNS; i++) z[i] *= COLUMNS[i].scale;
  return are_within(z, MODEL_COLUMNS, WILDEST_COLUMN) ? MODEL_OK : MODEL_BAD_WINDOW;
}

/* ----- Answering ----- */

/* FNV-1a, from a start that only this model has. */
static uint32_t checksum_of(const model_state* state) {
  const unsigned char* bytes = (const unsigned char*)state;
  uint32_t checksum = FINGERPRINT;
  for (uint32_t i = sizeof state->checksum; i < sizeof *state; i++)
    checksum = (checksum ^ bytes[i]) * 16777619u;
  return checksum;
}

int model_check(const model_state* state) {
  return state && state->checksum == checksum_of(state) ? MODEL_OK : MODEL_BAD_STATE;
}

static void normalise(float* chances) {
  float total = 0;
  for (int k = 0; k < MODEL_CLASSES; k++) total += chances[k];
  for (int k = 0; k < MODEL_CLASSES; k++) chances[k] /= total;
}

/* Returns the likeliest label. `z` counts from the centre. */
static int probabilities_of(const model_readout* r, const float* z, float* chances) {
  int best = MODEL_NO_CLASS;
  for (int k = 0; k < MODEL_CLASSES; k++) {
    chances[k] = r->biases[k];
    if (!(r->sizes[k] > 0)) continue;
    for (int i = 0; i < MODEL_COLUMNS; i++)
      chances[k] += r->weights[k][i] * within(z[i], -r->reach[i], r->reach[i]);
    if (best < 0 || chances[k] > chances[best]) best = k;
  }
  if (best < 0) return best;
  const float highest = chances[best];
  for (int k = 0; k < MODEL_CLASSES; k++)
    chances[k] = r->sizes[k] > 0 ? expf(chances[k] - highest) : 0;
  normalise(chances);
  return best;
}

static float novelty_of(const model_readout* r, const float* z, int label) {
  const float allowance = 1 + 1 / r->sizes[label];
  float squares = 0;
  for (int i = 0; i < MODEL_COLUMNS; i++) {
    const float distance = (z[i] - r->offsets[label][i]) * r->gains[i];
    squares += smaller(distance * distance / allowance, FARTHEST * FARTHEST);
  }
  const float distance = sqrtf(squares / MODEL_COLUMNS);
  return distance / (1 + distance);
}

static const model_readout* readout_of(const model_state* state) {
  return state ? &state->readout : &EXPORTED_READOUT;
}

int model_predict(const model_state* state, const float* window, float* probabilities,
                  float* novelty) {
  const model_readout* r = readout_of(state);
  float z[MODEL_COLUMNS], chances[MODEL_CLASSES];
  if (state && model_check(state) != MODEL_OK) return MODEL_BAD_STATE;
  if (columns_of(window, z) != MODEL_OK) return MODEL_BAD_WINDOW;
  for (int i = 0; i < MODEL_COLUMNS; i++) z[i] -= r->centre[i];

  const int label = probabilities_of(r, z, chances);
  if (label < 0) return label;
  const float strangeness = novelty_of(r, z, label);
  for (int k = 0; probabilities && k < MODEL_CLASSES; k++) probabilities[k] = chances[k];
  if (novelty) *novelty = strangeness;
  return strangeness > MAX_NOVELTY ? MODEL_UNKNOWN : label;
}

/* ----- The factor -----
 *
 * It is lower triangular, in blocks along its diagonal. Each block's rows lie one after another.
 */

static int row_start(int row) { return row * (row + 1) / 2; }

static void solve_lower(const float* L, int n, float* x) {
  for (int i = 0; i < n; i++) {
    const float* row = L + row_start(i);
    x[i] = (x[i] - dot(row, x, i)) / row[i];
  }
}

static void solve_upper(const float* L, int n, float* x) {
  for (int i = n - 1; i >= 0; i--) {
    const float* row = L + row_start(i);
    x[i] /= row[i];
    for (int j = 0; j < i; j++) x[j] -= row[j] * x[i];
  }
}

/* Adds `sign` times the outer product of `v`, by a rotation for each column. For a sign of -1 those
 * are hyperbolic, in the mixed form that is stable (Bojanczyk, Brent, Van Dooren and de Hoog,
 * 1987). Each entry gets only its change added, since a rotation is near the identity. */
static void update_block(float* L, int n, float* v, float sign) {
  for (int j = 0; j < n; j++) {
    const float sine = v[j] / L[row_start(j) + j];
    const float cosine = sqrtf(1 + sign * sine * sine);
    const float growth = sign * sine * sine / (1 + cosine); /* the cosine, less 1 */
    L[row_start(j) + j] += growth * L[row_start(j) + j];
    for (int i = j + 1; i < n; i++) {
      float* entry = &L[row_start(i) + j];
      const float old = *entry;
      *entry += (sign * sine * v[i] - growth * old) / cosine;
      v[i] = sign > 0 ? (v[i] - sine * old) / cosine : cosine * v[i] - sine * *entry;
    }
  }
}

static void update(model_sums* s, float* v, float sign) {
  float* L = s->factor;
  for (int b = 0; b < BLOCKS; b++) {
    update_block(L, WIDTHS[b], v, sign);
    L += row_start(WIDTHS[b]);
    v += WIDTHS[b];
  }
}

/* Multiplies `x` by the inverse of the scatter plus the identity. */
static void solve(const model_sums* s, float* x) {
  const float* L = s->factor;
  for (int b = 0; b < BLOCKS; b++) {
    solve_lower(L, WIDTHS[b], x);
    solve_upper(L, WIDTHS[b], x);
    L += row_start(WIDTHS[b]);
    x += WIDTHS[b];
  }
}

/* What a learned sample has added to the scatter S has a leverage v' inv(S + 0.1) v below 1. That
 * is a series in the inverse of S + 1, whose terms are positive, and take one solve each. */
static float leverage_in_block(const float* L, int n, float* v) {
  float leverage = 0, weight = 1;
  for (int term = 0; term < TERMS_OF_LEVERAGE; term++) {
    if (term % 2) {
      solve_upper(L, n, v);
    } else {
      solve_lower(L, n, v);
    }
    leverage += weight * dot(v, v, n);
    weight *= 0.9f;
  }
  return leverage;
}

/* Whether the scatter can hold the outer product of `v`. */
static int may_hold(const model_sums* s, const float* v) {
  const float* L = s->factor;
  float u[MODEL_COLUMNS];
  for (int b = 0; b < BLOCKS; b++) {
    for (int i = 0; i < WIDTHS[b]; i++) u[i] = v[i];
    if (!(leverage_in_block(L, WIDTHS[b], u) < MOST_LEVERAGE)) return 0;
    L += row_start(WIDTHS[b]);
    v += WIDTHS[b];
  }
  return 1;
}

/* ----- Learning ----- */

static float weight_of(const model_sums* s, int k) { return s->exported[k] + (float)s->added[k]; }

/* How many samples a class's mean rests on. A weight above 1 counts as repeats. */
static float size_of(const model_sums* s, int k) {
  const float weight = weight_of(s, k), samples = (float)(s->samples[k] + s->added[k]);
  return weight > 0 ? larger(larger(weight, samples), 1) : 0;
}

static float mean_of(const model_sums* s, int k, int i) {
  return s->totals[k][i] / weight_of(s, k);
}

/* Knuth's two-sum keeps what rounding would lose, so that unlearning leaves no trace. */
static void add_exactly(float* total, float* rest, float value) {
  const float sum = *total + value, added = sum - *total;
  const float lost = *rest + ((*total - (sum - added)) + (value - added));
  *total = sum + lost;
  *rest = lost - (*total - sum);
}

static void place_classes(const model_sums* s, model_readout* r, float count) {
  for (int i = 0; i < MODEL_COLUMNS; i++) {
    float total = 0, furthest = 0;
    for (int k = 0; k < MODEL_CLASSES; k++) total += r->sizes[k] > 0 ? mean_of(s, k, i) : 0;
    r->centre[i] = total / count;
    for (int k = 0; k < MODEL_CLASSES; k++) {
      r->offsets[k][i] = r->sizes[k] > 0 ? mean_of(s, k, i) - r->centre[i] : 0;
      furthest = larger(furthest, fabsf(r->offsets[k][i]));
    }
    r->reach[i] = furthest + REACH * UNIT;
  }
}

static void measure_scatter(const model_sums* s, model_readout* r, float freedom) {
  const float* row = s->factor;
  for (int b = 0, i = 0; b < BLOCKS; b++) {
    for (int length = 1; length <= WIDTHS[b]; row += length++) {
      const float scatter = larger(dot(row, row, length) - 1, 0);
      r->gains[i++] = sqrtf((freedom + IMAGINED) / (scatter + IMAGINED * UNIT * UNIT));
    }
  }
}

/* A score is the cosine with a class's mean after whitening. */
static void weigh_classes(const model_sums* s, model_readout* r, float count, float freedom) {
  float squares[MODEL_CLASSES], usual = 0, usual_length = 0;
  for (int k = 0; k < MODEL_CLASSES; k++) {
    for (int i = 0; i < MODEL_COLUMNS; i++) r->weights[k][i] = r->offsets[k][i];
    if (r->sizes[k] > 0) solve(s, r->weights[k]);
    squares[k] = dot(r->weights[k], r->offsets[k], MODEL_COLUMNS);
    usual += squares[k] / count;
  }
  usual = larger(usual, LEAST_SQUARE);
  for (int k = 0; k < MODEL_CLASSES; k++)
    if (r->sizes[k] > 0) usual_length += sqrtf(squares[k] + LIFT * usual) / count;

  const float separation = usual * (freedom + 1 / (UNIT * UNIT));
  const float fullness = 1 + MODEL_COLUMNS / (freedom + 1);
  const float sharpness =
      SHARPNESS * expf(BY_SEPARATION * logf(separation) + BY_FULLNESS * logf(fullness));
  for (int k = 0; k < MODEL_CLASSES; k++) {
    const float gain = usual_length / sqrtf(squares[k] + LIFT * usual);
    const float prior = r->sizes[k] > 0 ? logf(weight_of(s, k) / r->sizes[k]) : 0;
    for (int i = 0; i < MODEL_COLUMNS; i++) r->weights[k][i] *= sharpness * gain / usual;
    r->biases[k] = sharpness * LIFT * (gain - 1) + prior;
  }
}

/* Works out the readout from the sums, and seals the state. */
static void finish(model_state* state) {
  const model_sums* s = &state->sums;
  model_readout* r = &state->readout;
  float count = 0, freedom = FORGOTTEN_FREEDOM;
  for (int k = 0; k < MODEL_CLASSES; k++) {
    r->sizes[k] = size_of(s, k);
    if (!(r->sizes[k] > 0)) continue;
    count += 1;
    freedom += weight_of(s, k) * (1 - 1 / r->sizes[k]);
  }
  count = larger(count, 1);
  place_classes(s, r, count);
  measure_scatter(s, r, freedom);
  weigh_classes(s, r, count, freedom);
  state->checksum = checksum_of(state);
}

void model_init(model_state* state) {
  state->sums = EXPORTED_SUMS;
  finish(state);
}

static int checked_columns(const model_state* state, const float* window, int label, float* z) {
  if (model_check(state) != MODEL_OK) return MODEL_BAD_STATE;
  if (label < 0 || label >= MODEL_CLASSES) return MODEL_BAD_LABEL;
  return columns_of(window, z);
}

/* The scatter changes by the outer product of this, as in Welford's method. */
static void deviation_of(const model_sums* s, int k, const float* z, float factor, float* v) {
  for (int i = 0; i < MODEL_COLUMNS; i++) v[i] = factor * (z[i] - mean_of(s, k, i));
}

static void count_sample(model_sums* s, int k, const float* z, int sign) {
  for (int i = 0; i < MODEL_COLUMNS; i++)
    add_exactly(&s->totals[k][i], &s->rests[k][i], (float)sign * z[i]);
  s->added[k] += sign;
}

int model_learn(model_state* state, const float* window, int label) {
  float z[MODEL_COLUMNS], v[MODEL_COLUMNS];
  const int fault = checked_columns(state, window, label, z);
  if (fault != MODEL_OK) return fault;

  model_sums* s = &state->sums;
  const float weight = weight_of(s, label);
  if (weight > 0) {
    deviation_of(s, label, z, sqrtf(weight / (weight + 1)), v);
    update(s, v, 1);
  }
  count_sample(s, label, z, 1);
  finish(state);
  return MODEL_OK;
}

/* A class goes with its last sample, which must then be its mean. */
static int remove_class(model_sums* s, int k, const float* z) {
  for (int i = 0; i < MODEL_COLUMNS; i++)
    if (fabsf(z[i] - mean_of(s, k, i)) > 0.01f * UNIT + 1e-5f * fabsf(z[i]))
      return MODEL_NEVER_LEARNED;
  for (int i = 0; i < MODEL_COLUMNS; i++) s->totals[k][i] = s->rests[k][i] = 0;
  s->exported[k] = 0;
  s->samples[k] = s->added[k] = 0;
  return MODEL_OK;
}

int model_unlearn(model_state* state, const float* window, int label) {
  float z[MODEL_COLUMNS], v[MODEL_COLUMNS];
  const int fault = checked_columns(state, window, label, z);
  if (fault != MODEL_OK) return fault;

  model_sums* s = &state->sums;
  const float weight = weight_of(s, label),
              rest = s->exported[label] + (float)(s->added[label] - 1);
  if (rest < 0) return MODEL_NEVER_LEARNED;
  if (rest > 0) {
    deviation_of(s, label, z, sqrtf(weight / rest), v);
    if (!may_hold(s, v)) return MODEL_NEVER_LEARNED;
    update(s, v, -1);
    count_sample(s, label, z, -1);
  } else if (remove_class(s, label, z) != MODEL_OK) {
    return MODEL_NEVER_LEARNED;
  }
  finish(state);
  return MODEL_OK;
}

/* ----- Live frames ----- */

void model_stream_init(model_stream* stream) {
  stream->next = 0;
  stream->missing = MODEL_STEPS;
  stream->answers = 0;
}

static void reverse(model_stream* stream, int first, int end) {
  for (int last = end - 1; first < last; first++, last--) {
    for (int d = 0; d < MODEL_CHANNELS; d++) {
      const float value = stream->frames[first][d];
      stream->frames[first][d] = stream->frames[last][d];
      stream->frames[last][d] = value;
    }
  }
}

/* Turns the ring in place, so that its oldest frame comes first. */
static const float* window_of(model_stream* stream) {
  reverse(stream, 0, (int)stream->next);
  reverse(stream, (int)stream->next, MODEL_STEPS);
  reverse(stream, 0, MODEL_STEPS);
  stream->next = 0;
  return (const float*)stream->frames;
}

/* A belief ends when a class comes or goes. Returns their number. */
static float note_classes(model_stream* stream, const model_readout* r) {
  float count = 0;
  for (int k = 0; k < MODEL_CLASSES; k++) {
    const uint8_t is_known = r->sizes[k] > 0;
    if (stream->answers && stream->is_known[k] != is_known) stream->answers = 0;
    stream->is_known[k] = is_known;
    count += is_known;
  }
  return count;
}

/* Returns the least of the overlapping windows' novelties. */
static float note_novelty(model_stream* stream, float novelty) {
  float least = novelty;
  if (stream->answers < MODEL_OVERLAPPING) stream->answers++;
  for (int i = MODEL_OVERLAPPING - 1; i > 0; i--) {
    if (i >= stream->answers) continue;
    stream->novelties[i] = stream->novelties[i - 1];
    least = smaller(least, stream->novelties[i]);
  }
  stream->novelties[0] = novelty;
  return least;
}

/* The belief is that of a hidden Markov model, in which a class tends to go on. A window across a
 * change is stranger than one that it overlaps, and so counts for less. */
static int smoothed(model_stream* stream, const model_readout* r, const float* chances,
                    float novelty) {
  const float count = note_classes(stream, r);
  const int has_belief = stream->answers > 0 && STAYS > 0;
  const float news = NEWS * expf(-DOUBT_PER_NOVELTY * (novelty - note_novelty(stream, novelty)));
  int best = 0;
  for (int k = 0; k < MODEL_CLASSES; k++) {
    if (has_belief && chances[k] > 0) {
      const float prior = STAYS * stream->belief[k] + (1 - STAYS) / count;
      stream->belief[k] = prior * expf(news * logf(chances[k]));
    } else {
      stream->belief[k] = chances[k];
    }
    if (stream->belief[k] > stream->belief[best]) best = k;
  }
  normalise(stream->belief);
  return best;
}

int model_stream_push(model_stream* stream, const model_state* state, const float* frame,
                      float* probabilities, float* novelty) {
  float chances[MODEL_CLASSES], strangeness = 0;
  if (!are_within(frame, MODEL_CHANNELS, LARGEST_VALUE)) return MODEL_BAD_WINDOW;
  for (int d = 0; d < MODEL_CHANNELS; d++) stream->frames[stream->next][d] = frame[d];
  stream->next = (stream->next + 1) % MODEL_STEPS;
  if (--stream->missing > 0) return MODEL_WAITING;
  stream->missing = MODEL_HOP;

  int label = model_predict(state, window_of(stream), chances, &strangeness);
  if (label < 0) stream->answers = 0;
  if (label < MODEL_UNKNOWN) return label;
  if (label >= 0) label = smoothed(stream, readout_of(state), chances, strangeness);
  for (int k = 0; probabilities && k < MODEL_CLASSES; k++)
    probabilities[k] = label >= 0 ? stream->belief[k] : chances[k];
  if (novelty) *novelty = strangeness;
  return label;
}
