"""The eBPF source: the kernel's side, its loader, and the records that pass between them."""
