#include "conformance/backends.hpp"
#include "fixtures/fixtures.hpp"
#include "fixtures/text/bundled.hpp"
#include "golden/hash.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/checkpoint/parts.hpp"
#include "ref_cpu/text/generation.hpp"
#include "ref_cpu/text/reply_parser.hpp"
#include "tools/cli/device_options.hpp"
#include "tools/cli/status_line.hpp"
#include "tools/cli/text_io.hpp"
#include "tools/commands/commands.hpp"

namespace step5::commands {
namespace {

using namespace text;

constexpr Index default_max_tokens = 64;

struct GenerateOptions {
  std::string model;
  std::string tokenizer;
  std::string prompt;
  std::string messages;
  std::string raw;
  std::string tools;
  std::string backend = "cpu";
  std::optional<Index> max_tokens;
  std::optional<Index> drafts;
  std::string json;
  DeviceOptions device;
};

struct Request {
  std::string prompt;
  std::vector<Value> tools;
};

Request read_request(const GenerateOptions& options) {
  const int sources = !options.prompt.empty() + !options.messages.empty() + !options.raw.empty();
  if (sources != 1) throw InputError("expected exactly one of --prompt, --messages and --raw");
  Conversation conversation;
  if (!options.messages.empty()) conversation = read_conversation_file(options.messages);
  if (!options.tools.empty()) conversation.tools = read_tools_file(options.tools);
  if (!options.raw.empty()) return {read_text(options.raw), conversation.tools};

  if (!options.prompt.empty()) {
    require_utf8(options.prompt, {"--prompt"});
    conversation.messages.push_back({Message::Role::user, options.prompt});
  }
  conversation.add_generation_prompt = true;
  return {text::frame(conversation), conversation.tools};
}

Tokenizer load_tokenizer(const GenerateOptions& options) {
  const TokenizerFile file =
      open_tokenizer(options.tokenizer.empty() ? options.model : options.tokenizer);
  Tokenizer tokenizer(file.spec());
  if (const std::optional<Marker> marker = tokenizer.misplaced_marker()) {
    throw InputError("{}: {} is not id {}, expected Step-5's markers", file.origin, marker->text,
                     marker->id);
  }
  return tokenizer;
}

/// Only a prompt that leaves a <think> open has an output that starts as reasoning.
Reply parse_output(const Request& request, std::string_view output) {
  const std::size_t opened = request.prompt.rfind(markers::think.text);
  const bool is_thinking =
      opened != std::string::npos &&
      request.prompt.find(markers::think_end.text, opened) == std::string::npos;
  return parse_reply(output, request.tools,
                     is_thinking ? ReplyParser::Start::reasoning : ReplyParser::Start::content);
}

Model with_first_stages(const Model& text, Index count) {
  Config config = with_stages(text).config;
  if (count > config.stages) {
    throw InputError("--drafts is {}, expected at most {}: one for each prediction stage", count,
                     config.stages);
  }
  config.stages = count;
  return rebound(text, config);
}

ExitStatus run(const GenerateOptions& options) {
  const Backend backend = backend_named(options.backend);
  ResultFile json(options.json, {options.messages, options.raw, options.tools, options.tokenizer});
  const Request request = read_request(options);
  const Index drafts = options.drafts.value_or(0);
  const Model model =
      drafts > 0 ? with_first_stages(open_model(options.model), drafts) : open_model(options.model);
  for (const std::string& warning : warnings_about(model.config)) warn(warning);
  const Tokenizer tokenizer = load_tokenizer(options);
  const std::vector<Token> prompt = tokenizer.encode(request.prompt);
  checked_tokens(model.config, std::vector<Index>(prompt.begin(), prompt.end()), "the prompt");
  const StatusLine status;
  status(fmt::format("reading a prompt of {} tokens", prompt.size()));

  // Synthetic weights mostly choose ids that their small tokenizer does not define.
  Index generated = 0;
  const auto show = [&](Token id, std::string_view characters) {
    if (json.is_standard_output()) return status(fmt::format("token {}", ++generated));
    write_out(tokenizer.bytes_of(id).empty() ? fmt::format("<id {}>", id) : characters);
  };
  const auto engine = options.device.make_engine(backend, model);
  const Generation generation = text::generate(
      *engine, tokenizer, prompt, options.max_tokens.value_or(default_max_tokens), show, drafts);
  const Reply reply = parse_output(request, generation.text);
  const std::string hash = hash_of(generation.logits);
  std::string summary =
      fmt::format("\n{}ids = {}\nend = {}\nlogits_hash = {}\n", describe_calls(reply),
                  to_json(to_value(generation.ids)), name_of(generation.end), hash);
  Value result = to_value(reply);
  result.add("text", Value::string(generation.text))
      .add("prompt_ids", to_value(prompt))
      .add("ids", to_value(generation.ids))
      .add("end", Value::string(name_of(generation.end)))
      .add("logits_hash", Value::string(hash));
  if (drafts > 0) {
    summary += fmt::format("drafts = {} accepted of {}\n", generation.accepted, generation.drafted);
    result.add("drafted", Value::integer(generation.drafted))
        .add("accepted", Value::integer(generation.accepted));
  }
  json.write(to_json(result) + "\n", summary);
  options.device.report(*engine);
  return exit_passed;
}

}  // namespace

Action generate(Command& command) {
  const auto o = std::make_shared<GenerateOptions>();
  command.describe("Answer a prompt with greedy decoding",
                   "step5 generate --model synth:mini --prompt 'Name a tree.' --max-tokens 8");
  command.add_model(o->model);
  command.add("--prompt", o->prompt, "One user message").value("TEXT");
  command.add("--messages", o->messages, "JSON: messages, or a request; - is standard input")
      .value("FILE");
  command.add("--raw", o->raw, "Text to continue as it stands, with no framing").value("FILE");
  command.add("--tools", o->tools, "JSON: the tools, in place of the request's").value("FILE");
  command.add("--tokenizer", o->tokenizer, "A tokenizer.json (default: the model's)").value("FILE");
  command.add("--max-tokens", o->max_tokens, 1, INT64_MAX, "Stop after this many (default: 64)");
  command.add("--drafts", o->drafts, 0, INT32_MAX,
              "Decode speculatively, with so many drafts in each pass");
  command.add("--backend", o->backend, "scalar, cpu (default) or cuda").value("NAME");
  command.add("--json", o->json, "Write the result as JSON; - is standard output").value("FILE");
  o->device.declare(command);
  command.add_threads();
  return [o] { return run(*o); };
}

}  // namespace step5::commands
