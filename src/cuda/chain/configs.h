#pragma once

// A chain's GEMVs differ in format, so its kernel has every format's main loop, and picks one at
// run time.

#include <tuple>
#include <utility>

#include "cuda/dequant/scales.cuh"
#include "cuda/gemm/heuristics.h"
#include "formats/codec_list.h"

namespace switchglu::cuda::chain {

template <class... Codec>
auto configs_of(TypeList<Codec...> /*codecs*/)
    -> decltype(std::tuple_cat(GemmConfigs<Codec, BFloat16>{}...));
using Configs = decltype(configs_of(Codecs{}));
using ConfigIndices = std::make_index_sequence<std::tuple_size_v<Configs>>;

/// Returns the index in `Configs` of a format's.
inline int config_index(const Format& format) {
  const int group_size = specialized_group_size(format, DType::kBFloat16);
  return visit_codec(format, [&]<class Codec>(Codec) {
    return [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
      const auto matches = [&]<class Config>(Config) {
        return std::is_same_v<typename Config::Codec, Codec> && Config::kGroupSize == group_size;
      };
      return (0 + ... + (matches(std::tuple_element_t<kIndex, Configs>{}) ? int{kIndex} : 0));
    }(ConfigIndices());
  });
}

/// Calls `visit(Config{})`, after a binary search.
template <int kFirst = 0, int kEnd = std::tuple_size_v<Configs>, class Visit>
__device__ __forceinline__ void visit_config(int index, const Visit& visit) {
  constexpr int kMiddle = (kFirst + kEnd) / 2;
  if constexpr (kFirst == kMiddle) {
    visit(std::tuple_element_t<kFirst, Configs>{});
  } else if (index < kMiddle) {
    visit_config<kFirst, kMiddle>(index, visit);
  } else {
    visit_config<kMiddle, kEnd>(index, visit);
  }
}

}  // namespace switchglu::cuda::chain
