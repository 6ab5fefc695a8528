// Labels gestures as they come, and learns a new one at the press of a button.
//
// Wire a button from BUTTON to ground, and put your own sensor into readFrame. Press the button,
// and make the gesture until the LED goes out. Five presses are a good start.
#include <model.h>

const int BUTTON = 2;
const int NEW_GESTURE = MODEL_NAMED_CLASSES;  // the first spare class

#ifndef MODEL_FRAME_MICROSECONDS
#define MODEL_FRAME_MICROSECONDS 10000UL  // The model knows no rate. Put that of your data here.
#endif

// To keep what was learned, write the bytes of `state` to flash. After reading them back, call
// model_init only if model_check refuses them.
model_state state;
model_stream stream;
float window[MODEL_STEPS * MODEL_CHANNELS];
unsigned long due;

// One value for each of model_channel_names, in the units that the model has learned.
void readFrame(float *frame) {
  for (int channel = 0; channel < MODEL_CHANNELS; channel++) {
    frame[channel] = (float)analogRead(A0 + channel);
  }
}

// An answer may take longer than a frame. A sensor with a buffer of its own then loses none.
void nextFrame(float *frame) {
  while ((long)(micros() - due) < 0) {
  }
  due += MODEL_FRAME_MICROSECONDS;
  readFrame(frame);
}

void teach() {
  digitalWrite(LED_BUILTIN, HIGH);
  for (int step = 0; step < MODEL_STEPS; step++) {
    nextFrame(&window[step * MODEL_CHANNELS]);
  }
  digitalWrite(LED_BUILTIN, LOW);
  Serial.println(model_learn(&state, window, NEW_GESTURE) == MODEL_OK ? "Learned" : "Not learned");
  model_stream_init(&stream);
  due = micros();
}

void label() {
  float frame[MODEL_CHANNELS];
  nextFrame(frame);
  const int found = model_stream_push(&stream, &state, frame, NULL, NULL);
  if (found == MODEL_UNKNOWN) {
    Serial.println("Unknown");
  } else if (found >= 0) {
    Serial.println(found < MODEL_NAMED_CLASSES ? model_class_names[found] : "The new gesture");
  }
}

void setup() {
  Serial.begin(115200);
  pinMode(BUTTON, INPUT_PULLUP);
  pinMode(LED_BUILTIN, OUTPUT);
  model_init(&state);
  model_stream_init(&stream);
  due = micros();
}

void loop() {
  if (digitalRead(BUTTON) == LOW) {
    teach();
  } else {
    label();
  }
}
