"""The CPU back end: vector kernels on the file's own blocks, compiled by LLVM on first need."""
