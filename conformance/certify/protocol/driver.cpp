#include "conformance/certify/protocol/driver.hpp"

#include "conformance/certify/protocol/log.hpp"
#include "conformance/certify/protocol/stopwatch.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/folder.hpp"
#include "ref_cpu/base/limits.hpp"
#include "ref_cpu/text/value.hpp"

namespace step5::certify {
namespace {

namespace fs = std::filesystem;

constexpr const char* marker_name = ".step5-jobs";
/// An earlier run's verdict must not outlast the start of the next.
constexpr const char* written_names[] = {
    "jobs",        "logs",      "certificate.json", "certificate.html", "certificate.xml",
    "bisect.json", "reproducer"};
constexpr std::size_t longest_reason = 1000;
/// A reply that cannot be read may be half written. After this long without a change, it is not.
constexpr double settling_seconds = 3;
constexpr double leaving_seconds = 10;

/// Watches the file of a reply.
class Mailbox {
 public:
  explicit Mailbox(Path path) : path_(std::move(path)) {}

  void look() {
    std::error_code absent;
    const std::uintmax_t size = fs::file_size(path_, absent);
    if (absent) return;
    try {
      if (size > limits::reply_bytes) throw InputError("{}: is over 1 MB", path_.string());
      std::string text = read_file(path_);
      if (text != text_) unchanged_ = {};
      text_ = std::move(text);
      reply = parse_reply(text_, path_);
    } catch (const InputError& error) {
      reply.reset();
      complaint = error.what();
    }
  }

  bool holds_garbage() const {
    return !reply && !text_.empty() && unchanged_.seconds() > settling_seconds;
  }

  std::optional<Reply> reply;
  std::string complaint = "the port exited without writing its reply";

 private:
  Path path_;
  std::string text_;
  Stopwatch unchanged_;
};

/// Clears away what an earlier run left.
void claim_folder(const Path& folder) {
  const Path marker = folder / marker_name;
  for (const char* name : written_names) {
    if (fs::exists(marker) || !fs::exists(folder / name)) continue;
    throw InputError("{}: holds {}, which step5 did not write; expected another folder",
                     folder.string(), name);
  }
  write_file(marker, "");
  for (const char* name : written_names) fs::remove_all(folder / name);
  make_folder(folder / "logs");
}

Answer failed_answer(Failure failure, std::string detail) {
  return {.failure = failure, .detail = std::move(detail)};
}

/// For a port that has exited, or waits for another job.
Answer answer_in(const Mailbox& mailbox, const Job& job, const std::optional<Process::Exit>& exit) {
  const std::optional<Reply>& reply = mailbox.reply;
  const std::string reason = reply && !reply->reason.empty()
                                 ? text::abridge(reply->reason, longest_reason)
                                 : "no reason given";
  if (reply && reply->status == Reply::Status::failed) return {*reply, Failure::failed, reason};
  if (exit && !exit->is_clean())
    return failed_answer(Failure::crash, "the port " + exit->describe());
  if (!reply) return failed_answer(Failure::garbage, mailbox.complaint);
  if (reply->id != job.id) {
    return failed_answer(Failure::stale, fmt::format(R"(the reply has the id "{}", expected "{}")",
                                                     text::abridge(reply->id), job.id));
  }
  return {*reply, std::nullopt, reply->status == Reply::Status::unsupported ? reason : ""};
}

void drain(Process& process, Log& log) {
  constexpr int most_reads =
      4;  // each empties the pipe, but a port that stays may never fall silent
  for (int i = 0; i < most_reads; ++i) log.add(process.read_output());
}

}  // namespace

std::string_view name_of(Failure failure) {
  constexpr std::array<std::string_view, 6> names{"failed",  "crash", "timeout",
                                                  "garbage", "stale", "interrupted"};
  return names.at(static_cast<int>(failure));
}

Driver::Driver(CommandLine command, const Path& folder, TimeLimit limit)
    : command_(std::move(command)),
      folder_(fs::absolute(folder).lexically_normal()),
      limit_(limit) {
  require_program(command_);
  if (folder_.string().find_first_of("\r\n") != std::string::npos) {
    throw InputError("{}: has a line break, expected a path that fits on a line", folder_.string());
  }
  lock_.emplace(folder_, "run");
  claim_folder(folder_);
}

Job Driver::new_job(std::string kind, std::string_view name) {
  const std::string id = fmt::format("{:02}-{}", ++jobs_, name);
  make_folder(folder_ / "jobs" / id);
  return {.id = id, .kind = std::move(kind), .reply = folder_ / "jobs" / id / "reply.json"};
}

Job Driver::new_job(std::string_view name, const Path& model, std::string_view experts,
                    std::vector<Sequence> sequences, std::vector<Step> steps) {
  const bool is_batch = sequences.size() > 1;
  const Sequence& first = sequences.at(0);
  Job job = new_job(!steps.empty()       ? "schedule"
                    : is_batch           ? "batch"
                    : first.has_tile()   ? "vision"
                    : first.has_stages() ? "mtp"
                    : first.image        ? "images"
                                         : "model",
                    name);
  job.steps = std::move(steps);
  job.model = fs::absolute(model);
  job.experts = experts;
  for (std::size_t i = 0; i < sequences.size(); ++i) {
    sequences[i].out =
        job.folder() / (is_batch ? fmt::format("trace-{}.safetensors", i) : "trace.safetensors");
    if (sequences[i].image)
      write_image(*sequences[i].image,
                  sequences[i].image_file = job.folder() / "image.safetensors");
  }
  job.sequences = std::move(sequences);
  return job;
}

Answer Driver::run(const Job& job) {
  const Path path = job.folder() / "job.json";
  write_file(path, job_text(job));
  const Path log_path = folder_ / "logs" / (job.id + ".log");
  Log log(log_path);
  const Stopwatch stopwatch;
  if (process_) {
    process_->send(path.string() + "\n");
  } else {
    CommandLine command = command_;
    command.push_back(path);
    process_ = std::make_unique<Process>(command);
  }

  Answer answer = await(job, log);
  answer.seconds = stopwatch.seconds();
  drain(*process_, log);
  if (answer.failure || process_->exit()) process_.reset();
  answer.log = log_path;
  answer.log_tail = log.tail();
  for (const auto& [name, version] : answer.reply.versions) versions_[name] = version;
  return answer;
}

Answer Driver::await(const Job& job, Log& log) {
  const double allowed = limit_.for_tokens(job.tokens());
  const Stopwatch stopwatch;
  Mailbox mailbox(job.reply);
  for (;; log.add(process_->read_output())) {
    const std::optional<Process::Exit> exit =
        process_->exit();  // first, so that no reply is missed
    mailbox.look();
    if (is_interrupted()) return failed_answer(Failure::interrupted, "the harness was interrupted");
    if (exit || mailbox.holds_garbage() || (mailbox.reply && mailbox.reply->more)) {
      return answer_in(mailbox, job, exit);
    }
    if (allowed > 0 && stopwatch.seconds() > allowed) {
      return failed_answer(Failure::timeout,
                           fmt::format("the port {} within {:g} s",
                                       mailbox.reply ? R"(replied without "more", and did not exit)"
                                                     : "did not reply",
                                       allowed));
    }
  }
}

void Driver::reject(Answer& answer, Failure failure, std::string detail) {
  answer.failure = failure;
  answer.detail = std::move(detail);
  process_.reset();
}

void Driver::dismiss() {
  if (!process_) return;
  const std::string name = fmt::format("logs/{:02}-exit.log", jobs_);
  Log log(folder_ / name);
  process_->close_input();
  const Stopwatch stopwatch;
  while (!process_->exit() && !is_interrupted() && stopwatch.seconds() < leaving_seconds) {
    log.add(process_->read_output());
  }
  drain(*process_, log);
  const std::optional<Process::Exit>& exit = process_->exit();
  if (!is_interrupted() && !(exit && exit->is_clean())) {
    warnings_.push_back(fmt::format("at the end of its input the port {}; see {}",
                                    exit ? exit->describe() : "did not exit", name));
  }
  process_.reset();
}

}  // namespace step5::certify
