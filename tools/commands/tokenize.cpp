#include <ctime>

#include "conformance/text/answers.hpp"
#include "conformance/text/difference.hpp"
#include "fixtures/text/bundled.hpp"
#include "golden/token_file.hpp"
#include "ref_cpu/base/error.hpp"
#include "tools/cli/text_io.hpp"
#include "tools/commands/commands.hpp"

namespace step5::commands {
namespace {

using namespace text;

struct TokenizeOptions {
  std::string tokenizer;
  std::string input = "-";
  std::string text;
  bool jsonl = false;
  bool decode = false;
  bool stream = false;
  bool pieces = false;
  bool time = false;
};

void answer_cases(const Tokenizer& tokenizer, const TokenizeOptions& options) {
  answer_lines(options.input, [&](const Field& item) -> Value {
    if (options.stream) return answer_detokenize(tokenizer, item);
    if (!options.decode) return answer_tokenize(tokenizer, item);
    return Value::object().add("text", Value::string(tokenizer.decode(read_ids(item["ids"]))));
  });
}

void decode_file(const Tokenizer& tokenizer, const std::string& path) {
  std::vector<Token> ids;
  Index undefined = 0;
  for (const Index id : read_token_file(path == "-" ? "/dev/stdin" : path)) {
    if (id < 0 || id > INT32_MAX) {
      throw InputError("{}: has the id {}, expected 0 to {}", origin_of(path).name, id, INT32_MAX);
    }
    undefined += tokenizer.bytes_of(ids.emplace_back(id)).empty() ? 1 : 0;
  }
  if (undefined > 0) warn(fmt::format("{} of the ids are undefined and give no text", undefined));
  write_out(tokenizer.decode(ids));
}

void encode_text(const Tokenizer& tokenizer, const TokenizeOptions& options) {
  const std::string input = options.text.empty() ? read_text(options.input) : options.text;
  const std::clock_t start = std::clock();
  const std::vector<Token> ids = tokenizer.encode(input, {"--text"});  // a file was checked above
  const double seconds = static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;

  std::string out;
  for (const Token id : ids) {
    out += options.pieces ? fmt::format("{:6}  {}\n", id, show_token(tokenizer, id))
                          : fmt::format("{}{}", out.empty() ? "" : " ", id);
  }
  write_out(options.pieces ? out : out + "\n");
  if (options.time) write_error(fmt::format("encode_seconds = {:.6f}\n", seconds));
}

ExitStatus run(const TokenizeOptions& options) {
  if (!options.text.empty() && options.input != "-") {
    throw InputError("expected FILE or --text, not both");
  }
  if ((options.jsonl || options.decode) &&
      (!options.text.empty() || options.pieces || options.time)) {
    throw InputError("--text, --pieces and --time do not go with --jsonl or --decode");
  }
  if (options.stream && !(options.jsonl && options.decode))
    throw InputError("--stream goes with --jsonl and --decode, expected both");
  const Tokenizer tokenizer(open_tokenizer(options.tokenizer).spec());
  if (options.jsonl) {
    answer_cases(tokenizer, options);
  } else if (options.decode) {
    decode_file(tokenizer, options.input);
  } else {
    encode_text(tokenizer, options);
  }
  return exit_passed;
}

}  // namespace

Action tokenize(Command& command) {
  const auto o = std::make_shared<TokenizeOptions>();
  command.describe("Turn text into token ids, or ids into text",
                   "step5 tokenize --tokenizer synth:mini --text 'Name a tree.' --pieces");
  command.add("file", o->input, "What to read (default: standard input)").value("FILE");
  command.add("--tokenizer", o->tokenizer, "A tokenizer.json, a checkpoint folder or synth:FIXTURE")
      .value("FILE")
      .required();
  command.add("--text", o->text, "Encode this instead of a file").value("TEXT");
  command.flag("--pieces", o->pieces, "Print a line for each token, with its text");
  command.flag("--decode", o->decode, "Read ids and print their text");
  command.flag("--jsonl", o->jsonl, R"(Answer each line {"text"} with {"ids"}, or the reverse)");
  command.flag("--stream", o->stream,
               R"(With both of those, answer with {"deltas"}: one for each id)");
  command.flag("--time", o->time, "Print the CPU time of encoding to standard error");
  return [o] { return run(*o); };
}

}  // namespace step5::commands
