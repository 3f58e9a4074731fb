#pragma once

#include "cpu/simd/exp.h"

namespace flash::cpu {
namespace {

// The standard normal distribution at x: GELU is x * cdf, and its derivative cdf + x * density.
template <class T>
struct Normal {
  Vec<T> cdf, density;

  FLASH_INLINE explicit Normal(Vec<T> x) {
    const Vec<T> bell = exp_nonpositive<T>(x * x * T(-0.5));
    density = bell * T(0.3989422804014327);
    if constexpr (std::is_same_v<T, float>) {
      // A fit of cdf(-|x|) / (bell * t), with a relative error of 1.5e-7.
      constexpr float kTail[] = {0.119629301f,   0.120753926f, 0.0999136736f, 0.128561046f,
                                 -0.0536825878f, 0.206352409f, -0.157202478f, 0.0356746377f};
      const Vec<T> t = 1 / (1 + 0.3f * magnitude<T>(x));
      const Vec<T> tail = polynomial(t, kTail) * t * bell;
      cdf = x < 0 ? tail : 1 - tail;
    } else {
      cdf = x * -0.7071067811865476;
      for (int i = 0; i < kLanes<T>; ++i) cdf[i] = std::erfc(cdf[i]) / 2;
    }
  }
};

}  // namespace
}  // namespace flash::cpu
