#include "trampoline.inc"

lazy_file "only"
lazy_function stub

  .globl _start, leave, overwrite_arguments
#if defined(__x86_64__)
_start:
  call run
leave:
  mov $60, %eax
  syscall
overwrite_arguments:
  .irp name, rax, rdi, rsi, rdx, rcx, r8, r9, r10, r11
  mov $-1, %\name
  .endr
#if defined(__AVX__)
  vzeroall
#else
  .irp number, 0, 1, 2, 3, 4, 5, 6, 7
  pxor %xmm\number, %xmm\number
  .endr
#endif
  ret
#else
_start:
  bl run
leave:
  mov x8, 93
  svc 0
overwrite_arguments:
  .irp number, 0, 1, 2, 3, 4, 5, 6, 7
  mov x\number, -1
  movi v\number\().2d, 0
  .endr
  mov x8, -1
  ret
#endif
