#pragma once

// Compiles a function of plain loops for several generations of x86, picked when the program
// starts. The operations are the same in each, so the bits are too.
#if defined(__x86_64__) && !defined(__clang__)
#define STEP5_CLONES \
  [[gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default"), gnu::flatten]]
#else
#define STEP5_CLONES
#endif
