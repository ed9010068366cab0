"""What the CPU and GPU benchmarks share. It never imports a peer: those run in a process of their own."""
