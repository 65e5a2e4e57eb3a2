#include "conformance/certify/protocol/job.hpp"

#include <array>

#include "conformance/certify/protocol/schedule.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/json.hpp"
#include "ref_cpu/base/limits.hpp"
#include "ref_cpu/base/whole_input.hpp"

namespace step5::certify {
namespace {

constexpr std::array<std::string_view, 3> reply_statuses{"done", "unsupported", "failed"};

/// The kinds of job whose one sequence is written at the top level.
bool is_one_run(std::string_view kind) {
  return kind == "model" || kind == "mtp" || kind == "images" || kind == "vision";
}

OrderedJson sequence_json(const Sequence& sequence) {
  OrderedJson json{
      {"out", sequence.out},
      {"prefill", sequence.prefill},
      {"last_layer", sequence.last_layer ? OrderedJson(*sequence.last_layer) : nullptr},
      {"rows", sequence.rows ? OrderedJson(*sequence.rows) : nullptr},
      {"taps", tap_names(sequence.taps)},
      {"whole", tap_names(sequence.whole)},
      {"tokens", sequence.tokens}};
  if (sequence.image) json["image"] = sequence.image_file;
  if (sequence.has_tile()) {
    json.erase("tokens");
    json.erase("prefill");
  }
  if (sequence.prefix)
    json["prefix"] = {{"of", sequence.prefix->of}, {"tokens", sequence.cached()}};
  return json;
}

OrderedJson step_json(const Step& step) {
  OrderedJson json;
  for (const Feed& feed : step) {
    json.push_back({{"sequence", feed.sequence}, {"tokens", feed.tokens}});
    if (!feed.rejected.empty()) json.back()["rejected"] = feed.rejected;
  }
  return json;
}

std::vector<Token> read_ids(const JsonField& list) {
  std::vector<Token> ids(list.list_size());
  for (Index i = 0; i < std::ssize(ids); ++i)
    ids[i] = static_cast<Token>(list[i].integer(0, INT32_MAX));
  return ids;
}

/// Without the config, the taps after the last layer are numbered `after_any_layer`.
std::set<TapId> read_taps(const JsonField& list) {
  std::set<TapId> taps;
  for (Index i = 0; i < list.list_size(); ++i) {
    const std::optional<TapId> id = parse_tap(list[i].string());
    if (!id) list[i].fail("the name of a tap");
    taps.insert(*id);
  }
  return taps;
}

Sequence read_sequence(const JsonField& field, std::string_view kind) {
  const bool is_scheduled = kind == "schedule";
  Sequence sequence{.taps = read_taps(field["taps"]), .out = field["out"].string()};
  if (sequence.taps.empty()) field["taps"].fail("at least one tap");
  if (field.has("whole")) sequence.whole = read_taps(field["whole"]);
  if (kind == "vision") {
    sequence.image = read_tile(sequence.image_file = field["image"].string());
  } else {
    if (is_one_run(kind) && field.has("image"))
      sequence.image = read_image_rows({sequence.image_file = field["image"].string()});
    sequence.tokens = read_ids(field["tokens"]);
    if (sequence.tokens.empty()) field["tokens"].fail("at least one token");
    if (!is_scheduled) sequence.prefill = field["prefill"].integer(0, sequence.length());
  }
  if (is_scheduled && field.has("prefix")) {
    sequence.prefix = {field["prefix"]["of"].integer(0, INT32_MAX),
                       field["prefix"]["tokens"].integer(0, sequence.length() - 1)};
  }
  if (field.has("last_layer")) sequence.last_layer = field["last_layer"].integer(0, INT32_MAX);
  if (!field.has("rows")) return sequence;
  Positions& rows = sequence.rows.emplace();
  for (Index i = 0; i < field["rows"].list_size(); ++i) {
    rows.push_back(field["rows"][i].integer(
        i > 0 ? rows.back() + 1 : 0, sequence.has_tile() ? INT32_MAX : sequence.length() - 1));
  }
  return sequence;
}

Step read_step(const JsonField& list) {
  Step step;
  for (Index i = 0; i < list.list_size(); ++i) {
    step.push_back(
        {list[i]["sequence"].integer(0, INT32_MAX), list[i]["tokens"].integer(1, INT32_MAX)});
    if (list[i].has("rejected")) step.back().rejected = read_ids(list[i]["rejected"]);
  }
  return step;
}

std::string optional_text(const JsonField& object, const std::string& key) {
  return object.has(key) ? object[key].string() : "";
}

}  // namespace

Positions Sequence::rows_of(const Config& config, TapId id) const {
  const Index count = row_count(config, id, length());
  if (id.tap == Tap::logits) return position_range(std::max<Index>(count - 1, 0), count);
  if (!rows || id.tap == Tap::summaries || whole.contains(id)) return position_range(0, count);
  return {rows->begin(), std::ranges::lower_bound(*rows, count)};
}

Index Job::tokens() const {
  Index total = 0;
  for (const Sequence& sequence : sequences) total += sequence.length();
  return total;
}

std::vector<std::string> tap_names(const std::set<TapId>& taps) {
  std::vector<std::string> names(taps.size());
  std::ranges::transform(taps, names.begin(), &TapId::name);
  return names;
}

std::string job_text(const Job& job) {
  OrderedJson json{{"format", "step5-job"}, {"version", protocol_version}};
  const std::pair<const char*, std::string> texts[] = {
      {"id", job.id},       {"kind", job.kind},           {"reply", job.reply},
      {"model", job.model}, {"experts", job.experts},     {"op", job.op},
      {"cases", job.cases}, {"tokenizer", job.tokenizer}, {"vectors", job.vectors},
      {"out", job.out}};
  for (const auto& [key, text] : texts) {
    if (!text.empty()) json[key] = text;
  }
  for (const Sequence& sequence : job.sequences) {
    if (!is_one_run(job.kind)) {
      json["sequences"].push_back(sequence_json(sequence));
    } else {
      json.update(sequence_json(sequence));
    }
  }
  for (const Step& step : job.steps) json["steps"].push_back(step_json(step));
  return to_text(json);
}

Job read_job(const Path& path) {
  const Json json = parse_json_object(read_document(path), path.string());
  const JsonField top(json, path.string());
  top.require_format("step5-job", protocol_version);

  Job job{.id = top["id"].string(), .kind = top["kind"].string(), .reply = top["reply"].string()};
  const bool is_scheduled = job.kind == "schedule";
  if (is_one_run(job.kind) || job.kind == "batch" || is_scheduled) {
    job.model = top["model"].string();
    job.experts = optional_text(top, "experts");
    if (is_one_run(job.kind)) job.sequences.push_back(read_sequence(top, job.kind));
    if (!is_one_run(job.kind) && top["sequences"].list_size() > limits::sequences)
      top["sequences"].fail(fmt::format("at most {} sequences", limits::sequences));

    for (Index i = 0; !is_one_run(job.kind) && i < top["sequences"].list_size(); ++i) {
      job.sequences.push_back(read_sequence(top["sequences"][i], job.kind));
    }
    if (!is_scheduled) return job;
    for (Index i = 0; i < top["steps"].list_size(); ++i)
      job.steps.push_back(read_step(top["steps"][i]));
    const std::string flaw = flaw_in_schedule(job.sequences, job.steps);
    if (!flaw.empty()) throw InputError("{}: {}", path.string(), flaw);
    set_prefills(job.sequences, job.steps);
  } else if (job.kind == "op") {
    job.op = top["op"].string();
    job.vectors = top["vectors"].string();
    job.out = top["out"].string();
  } else if (job.kind.ends_with("tokenize") || job.kind == "frame" || job.kind == "parse" ||
             job.kind == "tile") {
    job.cases = top["cases"].string();
    job.out = top["out"].string();
    if (job.kind.ends_with("tokenize")) job.tokenizer = top["tokenizer"].string();
  }
  return job;
}

std::string reply_text(const Reply& reply) {
  OrderedJson json{{"id", reply.id}, {"status", reply_statuses.at(static_cast<int>(reply.status))}};
  if (!reply.reason.empty()) json["reason"] = reply.reason;
  if (!reply.versions.empty()) json["versions"] = reply.versions;
  if (!reply.weights.empty()) json["weights"] = reply.weights;
  if (!reply.not_honoured.empty()) json["not_honoured"] = reply.not_honoured;
  if (reply.more) json["more"] = true;
  return to_text(json);
}

Reply parse_reply(std::string_view text, const Path& path) {
  const Json json = parse_json_object(text, path.string());
  const JsonField top(json, path.string());
  const auto* status = std::ranges::find(reply_statuses, top["status"].string());
  if (status == reply_statuses.end()) top["status"].fail("done, unsupported or failed");

  Reply reply{.id = top["id"].string(),
              .status = static_cast<Reply::Status>(status - reply_statuses.begin()),
              .reason = optional_text(top, "reason")};
  if (top.has("versions")) {
    for (const auto& [name, version] : top["versions"].object().items()) {
      reply.versions[name] = version.is_string() ? version.get<std::string>() : version.dump();
    }
  }
  const std::string weights = optional_text(top, "weights");
  if (!weights.empty()) reply.weights = path.parent_path() / weights;
  for (Index i = 0; top.has("not_honoured") && i < top["not_honoured"].list_size(); ++i)
    reply.not_honoured.push_back(top["not_honoured"][i].string());
  reply.more = top.has("more") && top["more"].boolean();
  return reply;
}

}  // namespace step5::certify
