// FP64 functions for the RoPE tables, from correctly rounded operations only.
#pragma once

namespace step5 {

/// base^exponent for a positive base, to about 1e-14 relative.
double power(double base, double exponent);

struct SineCosine {
  double sine;
  double cosine;
};

/// To about 1e-16 absolute, for |angle| below 2^31.
SineCosine sine_cosine(double angle);

}  // namespace step5
