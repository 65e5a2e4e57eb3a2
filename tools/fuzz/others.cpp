// The smaller parsers.
#include "conformance/certify/protocol/job.hpp"
#include "conformance/certify/protocol/schedule.hpp"
#include "conformance/check.hpp"
#include "conformance/report/merge.hpp"
#include "conformance/vectors/vectors.hpp"
#include "fixtures/fixtures.hpp"
#include "fixtures/text/bundled.hpp"
#include "golden/converter/journal.hpp"
#include "golden/digest.hpp"
#include "golden/import/import.hpp"
#include "golden/token_file.hpp"
#include "ref_cpu/text/chat.hpp"
#include "ref_cpu/text/json_lines.hpp"
#include "tools/fuzz/target.hpp"

namespace step5::fuzz {
namespace {

std::string npy_file(const std::string& header, std::size_t data_bytes) {
  return std::string("\x93NUMPY\x01\0", 8) + static_cast<char>(header.size()) + '\0' + header +
         std::string(data_bytes, '\1');
}

const Target token_file{
    [](std::string_view input) { read_token_file(put("tokens", input)); },
    []() -> Seeds {
      return {"[1, 2, 3]", "\xEF\xBB\xBF 7;8\r\n1.176500e+05\r\n",
              npy_file("{'descr': '<i4', 'fortran_order': False, 'shape': (3,), }", 12),
              npy_file("{'descr': '>u2', 'fortran_order': True, 'shape': (1, 4), }", 8)};
    }};

const Target digest{[](std::string_view input) {
                      const Digest first = read_digest(put("digest", input));
                      const Digest again = read_digest(put("digest", to_text(first)));
                      promise(differing_taps(first, again).empty(), "a digest can be read back");
                    },
                    [] { return Seeds{compact_file("golden/digests/long.json")}; }};

void run_profile(std::string_view input) {
  const Profile parsed = parse_profile(input, "profile");
  promise(declarations(parse_profile(profile_text(parsed), "again")) == declarations(parsed),
          "a profile can be read back");
  parsed.graph(small_model(), 5);
}

Seeds profile_seeds() {
  return {compact_file("tools/tests/samples/profile-every-key-v1.json"),
          compact_file("conformance/tests/quantised.profile.json"),
          compact_file("conformance/profile/shipped/transformers.json"),
          compact_file("conformance/profile/shipped/llama.cpp.json"), compact(R"({
    "activations": "f16", "indexer": "bf16", "taps": {"out": "bf16"}, "queries": "fp8",
    "cache": {"keys": {"type": "nvfp4", "global_scale": "row"}, "values": "int8"},
    "product_inputs": {"all": {"type": "fp8", "block": "row"}, "q_proj": "default"},
    "all_reduce": {"type": "bf16", "ranks": 2}})")};
}

/// Two ranks' files, and a raw one.
Path small_dump() {
  const std::vector<TensorSpec> specs{{"ids", DType::i32, {3}},
                                      {"0.qkv", DType::f32, {3, 8}},
                                      {"0.o", DType::bf16, {3, 4}},
                                      {"1.o", DType::bf16, {3, 4}},
                                      {"1.scores", DType::f32, {3, 2, 0}}};
  put("dump/last.bin", std::string(40, '\0'));
  for (const char* name : {"dump/rank0.safetensors", "dump/rank1.safetensors"}) {
    SafetensorsWriter file(scratch() / name, specs);
    for (const TensorSpec& spec : specs) file.append(spec.name, std::vector(spec.elements(), 1.0F));
    file.commit();
  }
  return scratch() / "dump";
}

void run_import_map(std::string_view input) {
  static const Path dump = small_dump();
  import_trace(small_model().config, {dump, put("map", input), scratch() / "imported"});
}

Seeds import_map_seeds() {
  return {compact(R"({"file": "rank{rank}.safetensors", "tokens": {"tensor": "ids"}, "taps": [
    {"to": ["q_proj", "k_proj", "v_proj"], "tensor": "{layer}.q*", "ranks": "join",
     "split": "interleaved"},
    {"to": "out", "tensor": "{layer+0}.o", "ranks": "add", "round": "F16", "positions": [2, 0, 1],
     "plus": {"tensor": "{layer}.o", "ranks": "same", "shape": [4, -1], "transpose": [1, 0]}},
    {"to": "region_scores", "tensor": "{layer}.scores", "ranks": "same", "optional": true},
    {"to": "logits", "file": "*.bin", "dtype": "F32", "offset": 4, "positions": "last"}]})")};
}

void run_job(std::string_view input) {
  const certify::Job parsed = certify::read_job(put("job", input));
  parsed.tokens();
  job_text(parsed);
  for (Index i = 0; i < std::ssize(parsed.sequences) && !parsed.steps.empty(); ++i) {
    feed_starts(parsed.sequences, parsed.steps, i);
    if (const auto& prefix = parsed.sequences[i].prefix) origin_of(parsed.sequences, *prefix);
  }
}

Seeds job_seeds() {
  return {compact_file("tools/tests/samples/job-v1.json"),
          compact_file("tools/tests/samples/schedule-v1.json")};
}

void run_report(std::string_view input) {
  const Report report = merge_reports({put("report", input)});
  for (const Verdict required : {Verdict::exact, Verdict::conformant}) {
    terminal_report(report, required, required == Verdict::exact);
  }
  json_report(report, Verdict::exact);
  junit_report(report, Verdict::exact);
  html_report(report, Verdict::exact);
}

/// Of a trace from the model that is checked against, and of one from other weights.
Seeds report_seeds() {
  const Path path = put("reported", recorded({.globs = {"layers.0.attn_norm", "layers.0.q_proj"}}));
  Seeds seeds;
  for (const Seed seed : {default_seed, default_seed + 1}) {
    const Model model = synthetic_model("small", small_config(), seed);
    Report report = check(model, Trace(path, model.config), {.shard = Shard{0, 1}});
    report.part->trials.resize(3);
    seeds.push_back(compact(json_report(report, Verdict::exact)));
  }
  return seeds;
}

void run_chat(std::string_view input) {
  std::vector<std::string> warnings;
  const text::Value request = text::read_json(input, {"request"});
  text::require_utf8(frame(read_conversation(text::Field(request, "request"), warnings)), {});
}

Seeds chat_seeds() {
  Seeds seeds;
  for (const text::JsonLine& line : text::read_json_lines(text::bundled_file("chat.jsonl"), "")) {
    text::Value request = line.value;
    for (std::size_t i = 0; i < request.keys.size(); ++i) {
      if (request.keys[i] == "expect" || request.keys[i] == "why") request.items[i] = {};
    }
    seeds.push_back(compact(to_json(request)));
  }
  return seeds;
}

constexpr const char* stored_vectors = "conformance/vectors/tests/sample";

void run_manifest(std::string_view input) {
  static const Path folder = copy_of(stored_vectors);
  put(folder / "manifest.json", input);
  terminal_report(vectors::Folder(folder).check(folder), Verdict::exact, true);
}

void run_journal(std::string_view input) {
  const Path folder = put(Path("converted") / journal_file_name, input).parent_path();
  converter::Journal::read(folder).value().text();
}

const Target smaller_parsers[] = {
    token_file,
    digest,
    {run_import_map, import_map_seeds},
    {run_report, report_seeds},
    {run_chat, chat_seeds},
    {run_manifest, [] { return Seeds{compact_file(Path(stored_vectors) / "manifest.json")}; }},
    {run_journal, [] {
       return Seeds{
           compact_file(Path("tools/tests/samples/nvfp4-v1-unfinished") / journal_file_name)};
     }}};

}  // namespace

const Target profile{run_profile, profile_seeds};
const Target job{run_job, job_seeds};
const Target others{[](std::string_view input) { run_one_of(smaller_parsers, input); },
                    [] { return seeds_of_each(smaller_parsers); }};

}  // namespace step5::fuzz
