// As much of Arduino's core as the example sketch uses. Its button is always down.
#include <stddef.h>

enum { LOW, HIGH, OUTPUT, INPUT_PULLUP, LED_BUILTIN, A0 };

static inline unsigned long micros() {
  static unsigned long now;
  return now += 1000;
}
static inline int analogRead(int pin) { return (int)(micros() / 1000 % 7) * pin; }
static inline int digitalRead(int) { return LOW; }
static inline void digitalWrite(int, int) {}
static inline void pinMode(int, int) {}

static const struct {
  void begin(int) const {}
  void println(const char*) const {}
} Serial = {};
