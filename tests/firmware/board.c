/* Starts a program on QEMU's mps2-an386, a Cortex-M4, and measures its calls.
 *
 * Under -icount shift=0 an instruction takes a nanosecond, and SysTick counts at 25 MHz.
 */
#include <stdint.h>

#define REGISTER(address) (*(volatile uint32_t*)(address))
#define COPROCESSORS REGISTER(0xE000ED88)
#define TICK_CONTROL REGISTER(0xE000E010)
#define TICK_RELOAD REGISTER(0xE000E014)
#define TICKS REGISTER(0xE000E018)
#define INSTRUCTIONS_IN_TICK 40
#define PAINT 0xA5C3E187u
#define PAINTED_WORDS 4096

void _start(void); /* newlib's, which reaches the host's files through semihosting */

static void reset(void) {
  COPROCESSORS |= 0xFu << 20; /* the floating-point unit */
  TICK_RELOAD = 0xFFFFFF;
  TICK_CONTROL = 5;
  _start();
}

const struct {
  uint32_t stack;
  void (*reset)(void);
} vectors __attribute__((section(".vectors"), used)) = {0x20400000, reset};

static volatile uint32_t* top;
static uint32_t started;

void start_measuring(void) {
  __asm__ volatile("mov %0, sp" : "=r"(top));
  for (int i = 1; i <= PAINTED_WORDS; i++) top[-i] = PAINT;
  started = TICKS;
}

void stop_measuring(int32_t* instructions, int32_t* stack) {
  int words = PAINTED_WORDS;
  *instructions = (int32_t)((started - TICKS) & 0xFFFFFF) * INSTRUCTIONS_IN_TICK;
  while (words && top[-words] == PAINT) words--;
  *stack = 4 * words;
}
