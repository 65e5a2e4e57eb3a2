#pragma once

#include <vector>

#include "ref_cpu/base/file.hpp"

namespace step5 {

/// Reads token ids from a JSON list or an object that holds one, text with commas, semicolons or
/// white space between the ids, a one-dimensional .npy array, or the `tokens` of a trace.
std::vector<Index> read_token_file(const Path& path);

/// The same for ids that a model is to run on. Stops with an InputError past limits::count.
std::vector<Index> read_prompt_file(const Path& path);

}  // namespace step5
