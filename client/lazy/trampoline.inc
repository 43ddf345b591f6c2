// The macros that a lazy library's stubs are written with, and the path of a first call.
//
// A stub jumps through its slot, which at first leads to opkiln_lazy_enter. That keeps every
// register which may hold an argument, has runtime.cpp load the function, and jumps to it. So the
// function finds the caller's stack as it was, and an exception passes as through any frame.

// The folder that has the rest of the package, and the GPU targets that its files are built for.
.macro lazy_library folder, targets
  .section .rodata
  .globl opkiln_lazy_folder
  .hidden opkiln_lazy_folder
opkiln_lazy_folder:
  .asciz "\folder"
  .section .opkiln_targets, "a"
  .ascii "\targets"
.endm

// A DeferredFile, which the functions after it are of.
.macro lazy_file name
  .section .rodata
1:
  .asciz "\name"
  .data
  .balign 8
2:
  .quad 0, 1b
.endm

// A Slot and its stub. The stub is weak, since another file may instantiate the same template.
.macro lazy_function symbol
  .section .rodata
3:
  .asciz "\symbol"
  .data
4:
  .quad opkiln_lazy_enter, 3b, 2b
  .text
  .balign 16
  .weak \symbol
  .type \symbol, %function
\symbol:
#if defined(__x86_64__)
  lea 4b(%rip), %r11
  jmp *(%r11)
#elif defined(__aarch64__)
  adrp x16, 4b
  add x16, x16, :lo12:4b
  ldar x17, [x16]
  br x17
#endif
  .size \symbol, . - \symbol
.endm

  .section .note.GNU-stack, "", %progbits
  .text
  .balign 16
  .type opkiln_lazy_enter, %function
opkiln_lazy_enter:
  .cfi_startproc
#if defined(__x86_64__)
  push %rbp
  .cfi_def_cfa_offset 16
  .cfi_offset %rbp, -16
  mov %rsp, %rbp
  .cfi_def_cfa_register %rbp
  push %rbx
  .cfi_offset %rbx, -24
  .irp name, rax, rdi, rsi, rdx, rcx, r8, r9, r10
  push %\name
  .endr
  // Vectors of up to 512 bits are arguments too. XSAVE keeps them, where the system has it.
  sub $4096, %rsp
  and $-64, %rsp
  mov $1, %eax
  cpuid
  mov %ecx, %ebx
  and $1 << 27, %ebx
  jz 5f
  .irp word, 0, 1, 2, 3, 4, 5, 6, 7
  movq $0, 512 + 8 * \word(%rsp)
  .endr
  mov $0x46, %eax
  xor %edx, %edx
  xsave (%rsp)
  jmp 6f
5:
  fxsave (%rsp)
6:
  mov %r11, %rdi
  call opkiln_lazy_resolve
  mov %rax, %r11
  test %ebx, %ebx
  jz 7f
  mov $0x46, %eax
  xor %edx, %edx
  xrstor (%rsp)
  jmp 8f
7:
  fxrstor (%rsp)
8:
  lea -72(%rbp), %rsp
  .irp name, r10, r9, r8, rcx, rdx, rsi, rdi, rax, rbx, rbp
  pop %\name
  .endr
  .cfi_def_cfa %rsp, 8
  .cfi_restore %rbx
  .cfi_restore %rbp
  jmp *%r11
#elif defined(__aarch64__)
  stp x29, x30, [sp, -224]!
  .cfi_def_cfa_offset 224
  .cfi_offset x29, -224
  .cfi_offset x30, -216
  mov x29, sp
  stp x0, x1, [sp, 16]
  stp x2, x3, [sp, 32]
  stp x4, x5, [sp, 48]
  stp x6, x7, [sp, 64]
  stp x8, x18, [sp, 80]
  stp q0, q1, [sp, 96]
  stp q2, q3, [sp, 128]
  stp q4, q5, [sp, 160]
  stp q6, q7, [sp, 192]
  mov x0, x16
  bl opkiln_lazy_resolve
  mov x17, x0
  ldp x0, x1, [sp, 16]
  ldp x2, x3, [sp, 32]
  ldp x4, x5, [sp, 48]
  ldp x6, x7, [sp, 64]
  ldp x8, x18, [sp, 80]
  ldp q0, q1, [sp, 96]
  ldp q2, q3, [sp, 128]
  ldp q4, q5, [sp, 160]
  ldp q6, q7, [sp, 192]
  ldp x29, x30, [sp], 224
  .cfi_def_cfa_offset 0
  .cfi_restore x29
  .cfi_restore x30
  br x17
#else
#error "Files are deferred only on x86-64 and AArch64."
#endif
  .cfi_endproc
  .size opkiln_lazy_enter, . - opkiln_lazy_enter
