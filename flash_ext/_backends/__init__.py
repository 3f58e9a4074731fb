"""What computes a problem: the native extensions, torch's CUDA kernels, and portable tiles."""
