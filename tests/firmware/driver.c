/* Makes the calls that calls.bin lists, and writes what each gives to answers.bin.
 *
 * It runs on the host, and on an emulated Cortex-M4, where board.c measures each call.
 */
#include <stdio.h>

#include "model.h"

enum { PREDICT_EXPORTED, PREDICT, LEARN, UNLEARN, PUSH, SAVE, LOAD };

#ifdef __arm__
void start_measuring(void);
void stop_measuring(int32_t* instructions, int32_t* stack);
#else
static void start_measuring(void) {}
static void stop_measuring(int32_t* instructions, int32_t* stack) { *instructions = *stack = 0; }
#endif

static model_state state;
static model_stream stream;
static struct {
  int32_t kind, label;
  float window[MODEL_STEPS * MODEL_CHANNELS];
} call;
static struct {
  int32_t result, instructions, stack;
  uint32_t checksum;
  float novelty, probabilities[MODEL_CLASSES];
} answer;

static int with_file(int saves) {
  FILE* file = fopen("state.bin", saves ? "wb" : "rb");
  const size_t count =
      saves ? fwrite(&state, 1, sizeof state, file) : fread(&state, 1, sizeof state, file);
  fclose(file);
  return count == sizeof state ? model_check(&state) : MODEL_BAD_STATE;
}

static int made(void) {
  switch (call.kind) {
    case PREDICT_EXPORTED:
      return model_predict(NULL, call.window, answer.probabilities, &answer.novelty);
    case PREDICT:
      return model_predict(&state, call.window, answer.probabilities, &answer.novelty);
    case LEARN:
      return model_learn(&state, call.window, (int)call.label);
    case UNLEARN:
      return model_unlearn(&state, call.window, (int)call.label);
    case PUSH:
      return model_stream_push(&stream, &state, call.window, answer.probabilities, &answer.novelty);
    default:
      return with_file(call.kind == SAVE);
  }
}

int main(void) {
  FILE *calls = fopen("calls.bin", "rb"), *answers = fopen("answers.bin", "wb");
  model_init(&state);
  model_stream_init(&stream);
  while (fread(&call, sizeof call, 1, calls)) {
    start_measuring();
    answer.result = made();
    stop_measuring(&answer.instructions, &answer.stack);
    answer.checksum = state.checksum;
    fwrite(&answer, sizeof answer, 1, answers);
  }
  for (int k = 0; k < MODEL_NAMED_CLASSES; k++) printf("%s|", model_class_names[k]);
  fclose(calls);
  return fclose(answers);
}
