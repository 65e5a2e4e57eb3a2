// A progress folder, as `record` and `check` read it back.
#include "conformance/diagnosis/checker.hpp"
#include "conformance/diff.hpp"
#include "conformance/resume/checking.hpp"
#include "conformance/resume/recording.hpp"
#include "conformance/resume/terms.hpp"
#include "fixtures/fixtures.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/vector/cpu.hpp"
#include "tools/fuzz/target.hpp"

namespace step5::fuzz {
namespace {

using Files = std::map<std::string, std::string>;

constexpr const char* journal_name = "step5-progress.json";
constexpr const char* draft_name = "step5-progress.trace";
constexpr const char* residual_file_name = "step5-progress.residual-1";

class Stop : public std::exception {};

Path folder_with(const Files& files) {
  Path folder = scratch() / "progress";
  std::filesystem::remove_all(folder);
  for (const auto& [name, bytes] : files) put(folder / name, bytes);
  return folder;
}

/// What a run leaves in its folder when it throws Stop.
Files left_by(const std::function<void(const Path&)>& run) {
  const Path folder = folder_with({});
  Files files;
  try {
    run(folder);
  } catch (const Stop&) {
    for (const auto& entry : std::filesystem::directory_iterator(folder)) {
      files[entry.path().filename()] = read_file(entry.path());
    }
  }
  files.at(journal_name) = compact(files.at(journal_name));
  return files;
}

/// Only such a journal's values get past the checksum.
Json without_checksum(const std::string& journal) {
  Json json = Json::parse(journal);
  json.erase("checksum");
  return json;
}

Seeds journal_seeds(const Files& files) {
  return {files.at(journal_name), without_checksum(files.at(journal_name)).dump()};
}

/// Whether damage must be seen. libFuzzer can learn another checksum from the comparison.
bool keeps_checksum(std::string_view journal, const Files& files) {
  return Json::parse(journal).value("checksum", Json()) ==
         Json::parse(files.at(journal_name)).at("checksum");
}

/// The digest that the run gives, and that of its trace, and the trace's size.
std::string record_with(const Path& folder, Index stops_at = -1) {
  const Model& model = small_model();
  const std::vector<Token> tokens = random_tokens(model.config, default_seed, 3);
  const Path out = scratch() / "resumed";
  resume::Recording recording(model, tokens, {.globs = {"out", "router_ids", "logits"}}, out,
                              folder);
  const Digest result = recording.run(*make_host_engine(model, cpu::evaluator()), {{3}},
                                      [&](const std::string& /*name*/, Index done, Index /*all*/) {
                                        if (done == stops_at) throw Stop();
                                      });
  return to_text(result) + to_text(digest_of(out)) +
         std::to_string(std::filesystem::file_size(out));
}

const Files& stopped_recording() {
  static const Files files = left_by([](const Path& folder) { record_with(folder, 1); });
  return files;
}

/// Resumes with these files in place of the folder's own. True if nothing shows of that.
bool records_the_same_with(Files files) {
  static const std::string whole = record_with({});
  files.insert(stopped_recording().begin(), stopped_recording().end());
  return record_with(folder_with(files)) == whole;
}

void run_record_journal(std::string_view input) {
  const bool is_same = records_the_same_with({{journal_name, std::string(input)}});
  promise(is_same || !keeps_checksum(input, stopped_recording()), "a damaged journal is refused");
}

void run_draft(std::string_view input) {
  promise(records_the_same_with({{draft_name, std::string(input)}}), "a damaged draft is refused");
}

/// With a journal that vouches for the file, or it would never be opened.
void run_residual(std::string_view input) {
  Json journal = without_checksum(stopped_recording().at(journal_name));
  journal["state"]["residual"] = resume::files_term(put("residual", input));
  records_the_same_with({{journal_name, journal.dump()}, {residual_file_name, std::string(input)}});
}

/// A check of a trace that is wrong in one layer, stopped after layer 0.
class StoppedCheck {
 public:
  explicit StoppedCheck(Index wrong_layer)
      : trace_(wrong_trace(wrong_layer), small_model().config),
        files_(left_by([this](const Path& folder) { stop_in(folder); })) {}

  const Files& files() const { return files_; }

  void run(std::string_view journal) const {
    const resume::Checking checking(folder_with({{journal_name, std::string(journal)}}),
                                    small_model(), trace_, {});
    const Report report = check(small_model(), trace_, checking.options());
    terminal_report(report, Verdict::conformant, true);
    json_report(report, Verdict::conformant);
    junit_report(report, Verdict::conformant);
    html_report(report, Verdict::conformant);
    promise(report.verdict == Verdict::wrong || !keeps_checksum(journal, files_),
            "damage lets no wrong trace pass");
  }

 private:
  static Path wrong_trace(Index layer) {
    std::string bytes = recorded({.globs = {"attn_norm", "layers.0.out"}});
    const Path name = fmt::format("wrong-in-layer-{}", layer);
    const SafetensorsFile file(put(name, bytes));
    const StoredTensor& tensor = file.at(TapId{layer, Tap::attn_norm}.name());
    const Index sign = tensor.data - file.mapping().bytes().data() + size_of(tensor.spec.type) - 1;
    bytes[sign] = static_cast<char>(bytes[sign] ^ 0x80);
    return put(name, bytes);
  }

  void stop_in(const Path& folder) const {
    const resume::Checking checking(folder, small_model(), trace_, {});
    CheckOptions options = checking.options();
    options.on_progress = [&](CheckProgress state) {
      state.trials.resize(3);  // all of them would pass the fuzzer's longest input
      checking.options().on_progress(state);
      throw Stop();
    };
    check(small_model(), trace_, options);
  }

  Trace trace_;
  Files files_;
};

template <Index WrongLayer>
const StoppedCheck& stopped_check() {
  static const StoppedCheck stopped(WrongLayer);
  return stopped;
}

const Target progress_files[] = {
    {run_record_journal, [] { return journal_seeds(stopped_recording()); }},
    {run_draft, [] { return Seeds{stopped_recording().at(draft_name)}; }},
    {run_residual, [] { return Seeds{stopped_recording().at(residual_file_name)}; }},
    {[](std::string_view input) { stopped_check<0>().run(input); },
     [] { return journal_seeds(stopped_check<0>().files()); }},
    {[](std::string_view input) { stopped_check<1>().run(input); },
     [] { return journal_seeds(stopped_check<1>().files()); }}};

}  // namespace

const Target progress{[](std::string_view input) { run_one_of(progress_files, input); },
                      [] { return seeds_of_each(progress_files); }};

}  // namespace step5::fuzz
