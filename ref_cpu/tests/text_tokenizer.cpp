#include <catch2/catch.hpp>
#include <random>

#include "fixtures/fixtures.hpp"
#include "fixtures/text/bundled.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/text/generation.hpp"
#include "ref_cpu/text/json_lines.hpp"

namespace step5::text {
namespace {

using Catch::Contains;
using Ids = std::vector<Token>;
using Texts = std::vector<std::string>;

const TokenizerSpec& synthetic_spec() {
  static const TokenizerSpec spec = synthetic_tokenizer().spec();
  return spec;
}

/// Letters, digits, signs, marks and spaces of several scripts, markers, and any code point at all.
std::string random_text(std::mt19937& random) {
  static const Texts atoms{"a",    "Zed",    "the",     " ",       "  ",         "\n",
                           "\r\n", "1",      "2345",    ".",       "<",          "'s",
                           "é",    "\u0301", "\u4E2D",  "\u30AB",  "\t",         "🙂",
                           "Ġ",    "\u180E", "<think>", "</think", "<|im_end|>", {'\0'}};
  std::string text;
  for (auto count = random() % 40; count > 0; --count) {
    const char32_t code = random() % 0x110000;
    const bool is_surrogate = code >= 0xD800 && code < 0xE000;
    text += random() % 5 == 0 && !is_surrogate ? to_utf8(code) : atoms[random() % atoms.size()];
  }
  return text;
}

Texts pieces_of(const Texts& patterns, std::string_view text) {
  Texts pieces;
  Splitter(patterns, "test").split(text, [&](std::string_view piece) {
    pieces.emplace_back(piece);
  });
  return pieces;
}

constexpr std::string_view tiny = R"({"added_tokens": [], "normalizer": null, "padding": null,
  "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
    {"type": "Split", "pattern": {"Regex": "x"}, "behavior": "Isolated", "invert": false},
    {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}]},
  "post_processor": null, "decoder": {"type": "ByteLevel"},
  "model": {"type": "BPE", "dropout": null, "ignore_merges": false,
    "vocab": {"a": 0, "b": 1, "Ġ": 2, "ab": 3, "bĠ": 4, "aa": 5}, "merges": ["b Ġ", "a b"]}})";

Tokenizer tiny_with(std::string_view from, std::string_view to) {
  std::string json(tiny);
  return Tokenizer(
      read_tokenizer_spec(json.replace(json.find(from), from.size(), to), "tiny.json"));
}

/// Says what it is told to, and notes what it was fed.
class ScriptedEngine : public Engine {
 public:
  ScriptedEngine(const Model& model, Ids script) : Engine(model), script_(std::move(script)) {}

  Ids fed;

 private:
  std::vector<float> advance(const std::vector<Rows>& passes, TapSink& /*sink*/) override {
    for (const float id : passes.front().values()) fed.push_back(static_cast<Token>(id));
    std::vector<float> logits(model().config.vocabulary);
    logits[script_.at(said_++)] = logits.back() = 1;  // a tie, which the lower id wins
    return logits;
  }
  void clear_caches() override {}

  Ids script_;
  std::size_t said_ = 0;
};

}  // namespace

TEST_CASE("decoding restores any text, whole and token by token") {
  const Tokenizer tokenizer(synthetic_spec());
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    const std::string text = random_text(random);
    const Ids ids = tokenizer.encode(text);
    Utf8Stream stream;
    std::string streamed;
    for (const Token id : ids) {
      const std::string characters = stream.push(tokenizer.bytes_of(id));
      require_utf8(characters, {"a streamed part"});
      streamed += characters;
    }
    REQUIRE(streamed == text);
    REQUIRE(tokenizer.decode(ids) == text);
  }
  CHECK(tokenizer.decode(Ids{-1, 100000, 128895}).empty());
  CHECK_FALSE(tokenizer.misplaced_marker());
}

TEST_CASE("each bad UTF-8 sequence becomes one replacement character") {
  Utf8Stream stream;
  CHECK(stream.push("a\xF0\x9F") == "a");
  CHECK(stream.push("z\xC0\x80\xED\xA0\xE4\xB8") == "\uFFFDz\uFFFD\uFFFD\uFFFD\uFFFD");
  CHECK(stream.finish() == "\uFFFD");
}

TEST_CASE("merging by rank agrees with the definition, even when ranks are out of order") {
  std::mt19937 random(2);
  for (int round = 0; round < 200; ++round) {
    TokenizerSpec spec{.vocabulary = {{"a", 0}, {"b", 1}}};
    for (Token next = 2; next < 12; ++next) {
      spec.merges.push_back({Token(random() % next), Token(random() % next), next});
    }
    std::shuffle(spec.merges.begin(), spec.merges.end(), random);
    std::string piece(random() % 200, 'a');
    for (char& c : piece) c = random() % 3 == 0 ? 'b' : 'a';
    const Bpe bpe(spec);
    Ids scanned;
    Ids ranked;
    bpe.merge_by_scanning(piece, scanned);
    bpe.merge_by_rank(piece, ranked);
    REQUIRE(ranked == scanned);
  }
}

TEST_CASE("long runs overflow no stack") {
  const Tokenizer tokenizer(synthetic_spec());
  for (const char c : {'q', ' ', '<'}) {
    const std::string run(500'000, c);
    CHECK((tokenizer.decode(tokenizer.encode(run)) == run));
  }
}

TEST_CASE("splits nest, keep gaps, and classify by Unicode 16") {
  const Texts& splits = synthetic_spec().splits;
  CHECK(pieces_of(splits, "x  1234") == Texts{"x", "  ", "123", "4"});
  CHECK(pieces_of(splits, "!\U0001FA77a") == Texts{"!\U0001FA77", "a"});  // a symbol since 15
  CHECK(pieces_of({R"(\s+)"}, "a\u180E b") == Texts{"a\u180E", " ", "b"});
  CHECK(pieces_of({"b*"}, "ébbc") == Texts{"é", "bb", "c"});
}

TEST_CASE("a tokenizer.json is followed") {
  CHECK(tiny_with("", "").encode("ab ab") == Ids{0, 4, 3});
  CHECK(tiny_with(R"("b Ġ", "a b")", R"(["a", "b"], ["b", "Ġ"])").encode("ab ab") == Ids{3, 2, 3});
  CHECK(tiny_with(R"(, "use_regex": false)", "").encode("ab ab") == Ids{3, 2, 3});
  CHECK(tiny_with(R"(merges": false)", R"(merges": true)").encode("aa") == Ids{5});
  const Tokenizer added = tiny_with("[]", R"([{"id": 6, "content": "<"}, {"id": 7, "content": "<<"},
      {"id": 8, "content": "a<", "normalized": true}, {"id": 9, "content": "ba", "normalized": true}])");
  CHECK(added.encode("a<<<ba") == Ids{0, 7, 6, 9});
  CHECK(added.decode(Ids{7, 4}) == "<<b ");
  CHECK_THROWS_WITH(added.encode("c"), Contains("lacks the byte 0x63"));
}

TEST_CASE("what is not implemented, or contradicts itself, is refused by name") {
  const std::string_view edits[][3] = {
      {R"("normalizer": null)", R"("normalizer": {"type": "NFC"})", R"(normalizer.type is "NFC")"},
      {R"("padding": null)", R"("padding": {})", "padding is {}"},
      {R"(processor": null)", R"(processor": {"type": "BertProcessing"})", "BertProcessing"},
      {R"({"type": "ByteLevel"})", R"({"type": "Fuse"})", R"(decoder.type is "Fuse")"},
      {"Split", "Metaspace", R"(pretokenizers[0].type is "Metaspace")"},
      {"Isolated", "Removed", R"(behavior is "Removed")"},
      {R"(invert": false)", R"(invert": true)", "invert is true"},
      {R"(space": false)", R"(space": true)", "add_prefix_space is true"},
      {R"("x")", R"("\\w+")", R"(uses \w)"},
      {R"("x")", R"("x{1,3}+")", "uses }+"},
      {R"("x")", R"("(x")", "expected a regular expression"},
      {"BPE", "Unigram", R"(model.type is "Unigram")"},
      {R"(dropout": null)", R"(dropout": 0.1)", "dropout is 0.1"},
      {R"("aa": 5)", R"("aa": 4)", "an id that no other entry has"},
      {"a b", "b a", R"("ba" to be in model.vocab)"},
      {"a b", "ab", "two tokens"},
      {"[]", R"([{"id": 6, "content": "<", "lstrip": true}])", "lstrip is true"},
      {"[]", R"([{"id": 6, "content": "ab"}])", "expected 3, as given before"}};
  for (const auto& [from, to, message] : edits) {
    CHECK_THROWS_WITH(tiny_with(from, to),
                      Contains("tiny.json: ") && Contains(std::string(message)));
  }
}

TEST_CASE("bad input is located by line and offset") {
  const std::pair<std::string_view, std::string> inputs[] = {
      {"{}\n\n{\"a\": \"\xFF\"}", "in: line 3, offset 7: found the byte 0xFF"},
      {"{}\r\n{\"a\": 1,}", "in: line 2, offset 8: expected JSON"},
      {{"{}\0{", 4}, "in: line 1, offset 2: expected JSON"},
      {"\xFF\xFE{", "UTF-16"},
      {R"({"a": 1, "a": 2})", R"(the key "a" appears twice)"}};
  for (const auto& [input, message] : inputs) {
    CHECK_THROWS_WITH(read_json_lines(input, "in"), Contains(message));
  }
  CHECK_THROWS_WITH(read_json(std::string(100'000, '['), {"in"}), Contains("nested"));
  CHECK_THROWS_WITH(Tokenizer(synthetic_spec()).encode("a\nbc\xE4\xB8"),
                    Contains("line 2, offset 2"));
  CHECK(read_json_lines("\uFEFF{}\r\n \r\n[]", "in").size() == 2);
}

TEST_CASE("generation feeds each token back, and ends for one of three reasons") {
  const Tokenizer tokenizer(synthetic_spec());
  Model model = fixture_model("mini");
  const Ids prompt{0, 128798};
  const std::string answer = "Hm.</think>\U0001F333";  // the tree spans tokens
  Ids script = tokenizer.encode(answer);
  script.push_back(markers::turn_end.id);
  std::string heard;
  const auto listen = [&](Token /*id*/, std::string_view text) { heard += text; };

  ScriptedEngine engine(model, script);
  const Generation whole = generate(engine, tokenizer, prompt, 100, listen);
  CHECK(whole.ids == script);
  CHECK(whole.end == Generation::End::stop_token);
  CHECK((whole.text == answer && heard == answer));
  CHECK(Ids(engine.fed.begin() + 2, engine.fed.end()) == Ids(script.begin(), script.end() - 1));

  ScriptedEngine limited(model, script);
  const Generation cut = generate(limited, tokenizer, prompt, std::ssize(script) - 2, listen);
  CHECK(cut.end == Generation::End::max_tokens);
  CHECK(cut.text == "Hm.</think>\uFFFD");

  model.config.max_positions = 3;
  ScriptedEngine cramped(model, script);
  const Generation full = generate(cramped, tokenizer, prompt, 100, listen);
  CHECK((full.end == Generation::End::context && full.ids.size() == 2));
}

}  // namespace step5::text
