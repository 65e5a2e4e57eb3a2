// The words of a profile file, shared by its reader and its writer.
#pragma once

#include <array>
#include <string_view>

#include "conformance/oracle/coding.hpp"

namespace step5::profile_file {

constexpr std::string_view format_name = "step5-profile";
constexpr int version = 1;

struct NamedFormat {
  std::string_view name;
  oracle::Format format;
};

constexpr std::array<NamedFormat, 7> formats{{{"f32", oracle::f32},
                                              {"f16", oracle::f16},
                                              {"bf16", oracle::bf16},
                                              {"e4m3", oracle::e4m3},
                                              {"e5m2", oracle::e5m2},
                                              {"e2m1", oracle::e2m1},
                                              {"int8", oracle::int8}}};

struct NamedCoding {
  std::string_view name;
  oracle::Coding coding;
};

constexpr std::array<NamedCoding, 9> codings{{{"none", {}},
                                              {"f32", {}},
                                              {"f16", {oracle::f16}},
                                              {"bf16", {oracle::bf16}},
                                              {"e4m3", {oracle::e4m3}},
                                              {"e5m2", {oracle::e5m2}},
                                              {"int8", oracle::int8_blocks},
                                              {"fp8", oracle::fp8_blocks},
                                              {"nvfp4", oracle::nvfp4_blocks}}};

}  // namespace step5::profile_file
