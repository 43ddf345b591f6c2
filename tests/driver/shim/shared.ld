/* Gathers a kernel's __shared__ variables. */
SECTIONS {
  .shared : ALIGN(8) {
    HIDDEN(shim_shared_begin = .);
    *(.shared)
    . = ALIGN(8);
    HIDDEN(shim_shared_end = .);
  }
} INSERT AFTER .bss;
