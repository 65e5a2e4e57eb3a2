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

/// The first of each kind of code names that kind when a coding is written out.
constexpr std::array<NamedCoding, 18> codings{{{"none", {}},
                                               {"f32", {}},
                                               {"f16", {oracle::f16}},
                                               {"bf16", {oracle::bf16}},
                                               {"e4m3", {oracle::e4m3}},
                                               {"e5m2", {oracle::e5m2}},
                                               {"int8", oracle::int8_blocks},
                                               {"int5", {oracle::int5, 32}},
                                               {"int4", {oracle::int4, 32}},
                                               {"fp8", oracle::fp8_blocks},
                                               {"nvfp4", oracle::nvfp4_blocks},
                                               {"mxfp8", oracle::mxfp8_blocks},
                                               {"mxfp4", oracle::mxfp4_blocks},
                                               {"q8_0", oracle::q8_0_blocks},
                                               {"q5_0", oracle::q5_0_blocks},
                                               {"q5_1", oracle::q5_1_blocks},
                                               {"q4_0", oracle::q4_0_blocks},
                                               {"q4_1", oracle::q4_1_blocks}}};

/// In the order of ScaleFit.
constexpr std::array<std::string_view, 6> scale_fits{"peak",        "power_above", "power_below",
                                                     "signed_peak", "range",       "zero_point"};

}  // namespace step5::profile_file
