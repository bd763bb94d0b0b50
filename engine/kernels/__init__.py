"""Kernels, written once and compiled for the CPU and for CUDA."""
