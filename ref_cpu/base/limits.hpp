// How much an input may ask for. Past a limit it is an InputError, before the time or the memory is
// spent. docs/limits.md sets each beside the release's own figure.
#pragma once

#include "ref_cpu/base/index.hpp"

namespace step5::limits {

// Files. Those that are mapped, as safetensors are, may have any size.
constexpr Index file_bytes = Index{256} << 20;  ///< of JSON, or from a device; not of plain text
constexpr Index line_bytes = Index{128} << 20;
constexpr Index header_bytes = 100'000'000;  ///< safetensors' own limit

// JSON.
constexpr Index json_values = 10'000'000;
constexpr Index json_depth = 64;
constexpr Index text_json_depth = 256;  ///< in the text layer, where a tool's arguments may nest
constexpr Index object_keys = 1 << 20;  ///< and so the tensors of a file or an index
constexpr Index ordered_keys = 10'000;  ///< in all, where JSON is rewritten in its own order

// Tensors.
constexpr Index axes = 64;
constexpr Index elements = Index{1} << 48;

// Models. Ids and positions travel in floats, and a packed region id has 24 bits.
constexpr Index count = 1 << 24;  ///< tokens, the vocabulary, and the elements in one row of a tap
constexpr Index width = 1 << 18;  ///< of the residual and of a feed-forward layer; regions kept
constexpr Index parts = 4096;     ///< layers, experts, heads, and the width of a head
constexpr Index matrix_elements = Index{1} << 34;

// The text layer.
constexpr Index token_id = (1 << 22) - 1;
constexpr Index added_token_bytes = 4096;
constexpr Index splits = 64;
constexpr Index match_steps = 10'000'000;   ///< of a split's pattern, for one match…
constexpr Index match_steps_per_byte = 64;  ///< …and these for each byte of the text
constexpr Index schema_steps = 10'000'000;  ///< to find the types of all the tools' parameters

// Import maps and reports.
constexpr Index pattern_holes = 64;
constexpr Index fused_taps = 64;
constexpr Index reported_count = Index{1} << 32;
constexpr Index profile_entries = 16;  ///< under `either`, and under `by_layer`

constexpr Index reply_bytes = 1 << 20;  ///< of a port

constexpr Index sequences = 4096;  ///< of one job

}  // namespace step5::limits
