#include "conformance/resume/progress.hpp"

#include "conformance/resume/terms.hpp"
#include "golden/hash.hpp"
#include "ref_cpu/base/error.hpp"

namespace step5::resume {
namespace {

constexpr JournalFormat progress_format{"step5-progress", 1};

/// Starts the name of every file that is ours to remove.
constexpr std::string_view own_prefix = "step5-progress.";

constexpr const char* restart_advice = "remove the folder to start again";

bool is_own(const Path& file) { return file.filename().string().starts_with(own_prefix); }

/// Of the values, whatever the white space and the order of the keys.
std::string journal_checksum(Json journal) {
  journal.erase("checksum");
  return text_term(journal.dump(-1, ' ', false, Json::error_handler_t::replace));
}

}  // namespace

ProgressFolder::ProgressFolder(const Path& path, const std::string& command, Terms terms)
    : folder_(path, command), terms_(std::move(terms)), journal_(file("json")) {
  terms_.insert(terms_.begin(),
                {{"command", command}, {"arithmetic", std::to_string(arithmetic_version)}});
  if (std::optional<Json> saved = progress_format.read(journal_)) {
    saved_ = std::move(*saved);
    require_same_terms();
    return;
  }
  remove_files_but({});  // of a run that finished no layer, or was killed while it cleared up
  folder_.require_empty();
}

void ProgressFolder::require_same_terms() const {
  const JsonField top(saved_, journal_.string());
  top.allow_keys({"format", "version", "terms", "state", "checksum"});
  // Folders from before the checksum lack one term too.
  const bool has_checksum = saved_.contains("checksum");
  for (const auto& [name, value] : terms_) {
    if (!has_checksum && name == small_tensors_name && !top["terms"].has(name)) continue;
    if (top["terms"][name].string() == value) continue;
    throw InputError(
        "{}: holds the progress of a run that differs in its {}, expected the same; {}",
        folder_.path().string(), name, restart_advice);
  }
  if (has_checksum && top["checksum"].string() != journal_checksum(saved_)) {
    throw InputError("{}: is damaged, expected what its checksum says; {}", journal_.string(),
                     restart_advice);
  }
}

std::optional<JsonField> ProgressFolder::saved() const {
  if (saved_.is_null()) return std::nullopt;
  return JsonField(saved_, journal_.string())["state"];
}

Path ProgressFolder::file(const std::string& name) const {
  return folder_.path() / (std::string(own_prefix) + name);
}

void ProgressFolder::save(const OrderedJson& state, const std::set<Path>& kept) const {
  OrderedJson terms;
  for (const auto& [name, value] : terms_) terms[name] = value;
  OrderedJson journal = progress_format.blank();
  journal.update({{"terms", terms}, {"state", state}});
  const std::string checksum = journal_checksum(Json(journal));
  journal["checksum"] = checksum;
  folder_.sync();  // the files, before the state that names them
  folder_.write(journal_.filename(), to_text(journal));
  std::set<Path> remaining = kept;
  remaining.insert(journal_);
  remove_files_but(remaining);
}

void ProgressFolder::remove() const {
  folder_.remove(journal_.filename());
  remove_files_but({});
  std::error_code holds_other_files;
  std::filesystem::remove(folder_.path(), holds_other_files);
}

void ProgressFolder::remove_files_but(const std::set<Path>& kept) const {
  for (const auto& entry : std::filesystem::directory_iterator(folder_.path())) {
    if (is_own(entry.path()) && !kept.contains(entry.path())) std::filesystem::remove(entry.path());
  }
}

}  // namespace step5::resume
