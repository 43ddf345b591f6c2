// CUDA's static runtime hides its functions, and a second copy of it would have its own last error
// and kernels. So a library exports them under other names, and its deferred files go through those.

.macro lazy_forwarder from, to, visibility=globl
  .text
  .balign 16
  .globl \from
  .\visibility \from
  .type \from, %function
\from:
#if defined(__x86_64__)
  jmp \to@PLT
#else
  b \to
#endif
  .size \from, . - \from
.endm

  .section .note.GNU-stack, "", %progbits
