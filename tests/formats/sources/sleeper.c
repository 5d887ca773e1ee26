/* A container's only program. It has no C library, so none is kept with it. */

void _start(void) {
    enum { PAUSE = 34 };
    for (;;) {
        long call = PAUSE;
        __asm__ volatile("syscall" : "+a"(call) : : "rcx", "r11");
    }
}
