#include <catch2/catch.hpp>
#include <cmath>
#include <random>

#include "fixtures/text/bundled.hpp"
#include "ref_cpu/text/json_lines.hpp"
#include "ref_cpu/text/reply_parser.hpp"

namespace step5::text {
namespace {

using Catch::Contains;
using Texts = std::vector<std::string>;

Value json(std::string_view text) { return read_json(text, {"test"}); }

/// The prompt between BOS and the end, with the turn markers shortened to brackets.
std::string framed(std::string_view request, Texts* warnings = nullptr) {
  Texts ignored;
  std::string prompt =
      frame(read_conversation({json(request), "test"}, warnings ? *warnings : ignored));
  for (const auto& [marker, bracket] :
       {std::pair{markers::begin.text, ""}, {"<|im_start|>", "["}, {"<|im_end|>\n", "]"}}) {
    for (std::size_t at = 0; (at = prompt.find(marker)) != prompt.npos;) {
      prompt.replace(at, marker.size(), bracket);
    }
  }
  return prompt;
}

std::vector<Value> tool_with(const std::string& properties) {
  return {json(R"({"function": {"name": "f", "parameters": {"properties": )" + properties +
               R"(, "$defs": {"N": {"type": "integer"}, "Loop": {"$ref": "#/$defs/Loop"}}}}})")};
}

Reply parse_in_chunks(std::string_view output, const std::vector<Value>& tools,
                      const std::function<bool(std::size_t)>& cuts_after) {
  ReplyParser parser(tools);
  Reply reply;
  for (std::size_t start = 0, at = 0; at < output.size(); ++at) {
    if (at + 1 < output.size() && !cuts_after(at)) continue;
    reply += parser.feed(output.substr(start, at + 1 - start));
    start = at + 1;
  }
  return reply += parser.finish();
}

std::string draw(std::mt19937& random, const Texts& atoms, unsigned most) {
  std::string text;
  for (auto count = random() % (most + 1); count > 0; --count)
    text += atoms[random() % atoms.size()];
  return text;
}

/// Holds anything but the parameter tags, which the format cannot escape.
std::string random_string(std::mt19937& random) {
  return draw(random,
              {"\n", " ", "\r", "a", "1", "null", "\"", "\\", "<", ">", "架", "</function>",
               "<tool_call>", "</tool_call>", "</think>", "</param"},
              6);
}

Value random_value(std::mt19937& random, Value::Kind kind) {
  using Kind = Value::Kind;
  const auto number = static_cast<std::int32_t>(random());
  if (kind == Kind::boolean) return Value::boolean(number < 0);
  if (kind == Kind::integer) return Value::integer(Index{number} * number * (number % 2));
  if (kind == Kind::real) return Value::real(std::ldexp(number, number % 200));
  if (kind == Kind::string) return Value::string(random_string(random));
  Value value{kind};
  for (unsigned count = kind == Kind::null ? 0 : random() % 3; count > 0; --count) {
    if (kind == Kind::object) value.keys.push_back(std::to_string(count));
    value.items.push_back(random_value(random, static_cast<Kind>(random() % 7)));
  }
  return value;
}

}  // namespace

TEST_CASE("JSON is written as Python writes it") {
  CHECK(to_json(json(
            R"({"z":[1.0,1E2,1e15,1e16,0.0001,0.00001,-0.0,-0],"a":"\u00e9\u001f\/\u007f"})")) ==
        "{\"z\": [1.0, 100.0, 1000000000000000.0, 1e+16, 0.0001, 1e-05, -0.0, 0], "
        "\"a\": \"é\\u001f/\x7F\"}");
  CHECK(to_json(json("-123456789012345678901234567890")) == "-123456789012345678901234567890");
}

TEST_CASE("framing follows the template in its corners") {
  Texts warnings;
  CHECK(framed(R"([{"role": "tool", "content": "1"}, {"role": "developer", "content": "x"},
                   {"role": "tool", "content": {"text": "2"}}])",
               &warnings) ==
        "[tool_response\n<tool_response>1</tool_response>]"
        "[tool_response\n<tool_response>2</tool_response>]");
  CHECK(warnings == Texts{R"(test: [1].role is "developer", which the chat format leaves out)"});
  CHECK(framed(R"([{"role": "system", "name": "observation", "content": "s"}])") == "[system\ns]");
  CHECK(framed(R"({"preserve_thinking": false, "messages": [{"role": "user", "content": "q"},
          {"role": "assistant", "content": "<think>\nr\n</think>\n\nc"},
          {"role": "user", "content": "<tool_response></tool_response>"}]})") ==
        "[user\nq][assistant\n<think>r</think>c][user\n<tool_response></tool_response>]");
  CHECK(
      framed(
          R"([{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{\"a\":[1]}"}]}])") ==
      "[assistant\n<think></think><tool_call>\n<function=f>\n<parameter=a>\n[1]\n</parameter>\n"
      "</function>\n</tool_call>]");
}

TEST_CASE("a bad conversation is refused with the item's path") {
  const std::pair<std::string_view, std::string> requests[] = {
      {"[]", "at least one message"},
      {R"({"messages": [{"content": "x"}]})", "messages[0].role is missing"},
      {R"([{"role": "user", "content": 5}])", "[0].content is 5"},
      {R"({"messages": [{"role": "user"}], "kwargs": {"reasoning_effort": null}})",
       "kwargs.reasoning_effort is null"},
      {R"([{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{a"}]}])",
       "tool_calls[0].arguments: line 1, offset 1"}};
  for (const auto& [request, message] : requests)
    CHECK_THROWS_WITH(framed(request), Contains(message));
}

TEST_CASE("a city is parsed") {
  const Reply reply = parse_reply(
      "</think><tool_call>\n<function=get_weather>\n<parameter=city>\nParis\n</parameter>\n"
      "</function>\n</tool_call>",
      {});
  CHECK(reply == Reply{.calls = {{"get_weather", json(R"({"city":"Paris"})")}}});
}

TEST_CASE("values are typed by the schema") {
  const std::string rows[][3] = {
      {R"({"type": "integer"})", " +0012 ", "12"},
      {R"({"type": "integer"})", "-123456789012345678901", "-123456789012345678901"},
      {R"({"type": "integer"})", "2.5", "2.5"},
      {R"({"type": "integer"})", "None", R"("None")"},
      {R"({"type": "number"})", "3.0", "3.0"},
      {R"({"type": "number"})", "1e999", R"("1e999")"},
      {R"({"type": "number"})", "NaN", R"("NaN")"},
      {R"({"type": "boolean"})", "FALSE", "false"},
      {R"({"type": "array"})", "", R"("")"},
      {R"({"type": ["string", "integer"]})", "5", "5"},
      {R"({"type": ["string", "array"]})", "5", R"("5")"},
      {R"({"enum": [1, 2]})", "2", "2"},
      {R"({"anyOf": [{"$ref": "#/$defs/N"}]})", "7", "7"},
      {R"({"$ref": "#/$defs/Loop"})", "7", R"("7")"},
      {"true", "12", R"("12")"}};
  for (const auto& [schema, text, expected] : rows) {
    CAPTURE(schema, text);
    const ArgumentTypes types(tool_with(R"({"k": )" + schema + "}"));
    CHECK(to_json(types.convert("f", "k", text)) == expected);
  }
}

TEST_CASE("a broken call is reported, and its text stays in the content") {
  using Kind = Problem::Kind;
  const std::string good = frame(ToolCall{"f", json(R"({"a": "1", "b": "2"})")});
  for (std::size_t size = markers::call.text.size(); size < good.size(); ++size) {
    const Reply reply = parse_reply("</think>" + good + good.substr(0, size), {});
    REQUIRE((reply.calls.size() == 1 && reply.content == good.substr(0, size)));
    REQUIRE((reply.problems.size() == 1 && reply.problems[0].kind == Kind::truncated));
    REQUIRE(reply.problems[0].offset == 8 + std::ssize(good));
  }
  for (const std::string bad :
       {"<tool_call> in prose ", "<function=f></function>", "<tool_call><function=></function>",
        "<tool_call><function=f><parameter=a>x</parameter>y</parameter></function></tool_call>",
        "<tool_call><function=f><parameter=a 1</parameter><parameter=b>2</parameter></function>"}) {
    const Reply reply = parse_reply(std::string("</think>").append(bad) + good, {});
    CHECK((reply.calls.size() == 1 && reply.content == bad));
    CHECK((reply.problems.size() == 1 && reply.problems[0].kind == Kind::malformed));
  }
  for (const std::string doubtful : {"<parameter=a>1<parameter=b>2</parameter>",
                                     "<parameter=a>1</parameter><parameter=a>2</parameter>"}) {
    const Reply reply =
        parse_reply("</think><tool_call><function=f>" + doubtful + "</function></tool_call>", {});
    CHECK((reply.calls.size() == 1 && reply.calls[0].arguments.keys == Texts{"a"}));
    CHECK((reply.problems.size() == 1 && reply.problems[0].kind == Kind::ambiguous));
  }
}

TEST_CASE("text is released as soon as it cannot be a marker") {
  ReplyParser parser({});
  CHECK(parser.feed("a</th").reasoning == "a");
  CHECK(parser.feed("e</think>b<tool") == Reply{"</the", "b"});
  CHECK(parser.feed("_call><function=f></function></tool_call>").calls.size() == 1);
}

TEST_CASE("chunk boundaries do not matter") {
  std::mt19937 random(3);
  const auto check_cuts = [&](const std::string& output, const std::vector<Value>& tools) {
    const Reply whole = parse_reply(output, tools);
    bool same = parse_in_chunks(output, tools, [](std::size_t) { return true; }) == whole;
    for (std::size_t cut = 0; cut < output.size(); ++cut) {
      same &= parse_in_chunks(output, tools, [&](std::size_t at) { return at == cut; }) == whole;
      same &=
          parse_in_chunks(output, tools, [&](std::size_t) { return random() % 6 == 0; }) == whole;
    }
    CAPTURE(output);
    REQUIRE(same);
  };
  for (const char* name : {"tool-calls.jsonl", "tool-calls-disputed.jsonl"}) {
    for (const JsonLine& line : read_json_lines(bundled_file(name), name)) {
      check_cuts(line.field()["output"].string(), read_tools(line.field()));
    }
  }
  const Texts atoms{"<tool_call><function=f>",
                    "<tool_call>",
                    "<function=",
                    "<parameter=k>",
                    "<parameter=",
                    "</parameter>",
                    "</function></tool_call>",
                    "</function>",
                    "</think>",
                    "<",
                    "</",
                    ">",
                    "\n",
                    "架"};
  for (int round = 0; round < 500; ++round) check_cuts("</think>" + draw(random, atoms, 12), {});

  const std::string output = "<</think><<tool_";  // short enough for all 32,768 ways
  for (unsigned cuts = 0; cuts < 1U << (output.size() - 1); ++cuts) {
    const Reply reply =
        parse_in_chunks(output, {}, [&](std::size_t at) { return (cuts >> at & 1) != 0; });
    if (reply != Reply{"<", "<<tool_"}) FAIL("cuts " << cuts);
  }
}

TEST_CASE("a framed turn parses back to itself") {
  // In the order of Value::Kind.
  const Texts keys{"null", "boolean", "integer", "number", "string", "array", "object"};
  Value properties = Value::object();
  for (const std::string& key : keys)
    properties.add(key, Value::object().add("type", Value::string(key)));
  const std::vector<Value> tools = tool_with(to_json(properties));

  std::mt19937 random(4);
  for (int round = 0; round < 2000; ++round) {
    Reply said{draw(random, {"\n", "a", "<tool_call>"}, 4), draw(random, {"\n", " ", "b", "<"}, 4)};
    for (auto count = random() % 3; count > 0; --count) {
      ToolCall& call = said.calls.emplace_back(ToolCall{"f"});
      for (std::size_t kind = random() % 7; kind < 7; kind += 1 + random() % 3) {
        call.arguments.add(keys[kind], random_value(random, static_cast<Value::Kind>(kind)));
      }
    }
    const std::string prompt =
        frame(Conversation{{{Message::Role::assistant, said.content, said.reasoning, said.calls}}});
    const std::size_t start = prompt.find(markers::think.text) + markers::think.text.size();
    const std::string output = prompt.substr(start, prompt.rfind(markers::turn_end.text) - start);
    REQUIRE(to_json(to_value(parse_reply(output, tools))) == to_json(to_value(said)));
  }
}

}  // namespace step5::text
