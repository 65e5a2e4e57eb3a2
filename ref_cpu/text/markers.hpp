// The markers of Step-5's chat format.
#pragma once

#include <cstdint>
#include <string_view>

namespace step5::text {

using Token = std::int32_t;

/// Text that the tokenizer keeps whole.
struct Marker {
  std::string_view text;
  Token id;
};

namespace markers {

constexpr Marker begin{"<\uFF5Cbegin\u2581of\u2581sentence\uFF5C>", 0};
constexpr Marker image{"<im_patch>", 128001};
constexpr Marker turn{"<|im_start|>", 128006};
constexpr Marker turn_end{"<|im_end|>", 128007};
constexpr Marker call{"<tool_call>", 128008};
constexpr Marker call_end{"</tool_call>", 128009};
constexpr Marker result{"<tool_response>", 128010};
constexpr Marker result_end{"</tool_response>", 128011};
constexpr Marker calls{"<tool_calls>", 128012};  // the chat format never writes this pair
constexpr Marker calls_end{"</tool_calls>", 128013};
constexpr Marker think{"<think>", 128798};
constexpr Marker think_end{"</think>", 128799};

constexpr Marker all[] = {begin,  image,      turn,  turn_end,  call,  call_end,
                          result, result_end, calls, calls_end, think, think_end};

}  // namespace markers

/// The tags inside a call. To the tokenizer they are ordinary text.
namespace tags {

constexpr std::string_view function = "<function=";
constexpr std::string_view function_end = "</function>";
constexpr std::string_view parameter = "<parameter=";
constexpr std::string_view parameter_end = "</parameter>";

}  // namespace tags
}  // namespace step5::text
