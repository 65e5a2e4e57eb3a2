#include "conformance/suites/conform.hpp"

#include <mutex>

#include "conformance/suites/stored_runs.hpp"
#include "conformance/suites/vendor.hpp"
#include "conformance/text/suites.hpp"
#include "ref_cpu/base/parallel.hpp"

namespace step5 {
namespace {

enum class Effort { quick, slow, too_slow };

Effort effort_of_stored_run(std::string_view name, Backend backend) {
  if (name == "full" && backend != Backend::cuda) {
    return backend == Backend::cpu ? Effort::slow : Effort::too_slow;
  }
  if (backend >= Backend::cuda || name.starts_with("mini")) return Effort::quick;
  return backend == Backend::scalar && (name == "wide" || name == "lean-vision") ? Effort::too_slow
                                                                                 : Effort::slow;
}

}  // namespace

void conform(const ConformOptions& options, const std::function<void(const Outcome&)>& show) {
  const Path vendor = options.golden / "vendor";
  const auto is_wanted = [&](Effort effort) {
    return effort <= (options.slow ? Effort::slow : Effort::quick);
  };
  std::mutex announcing;
  const auto announce = [&](const std::string& check) {
    const std::lock_guard lock(announcing);
    if (options.on_start) options.on_start(check);
  };
  const auto on = [&](Backend backend, const std::string& check,
                      const std::function<Outcome()>& run) {
    announce(check + " on " + std::string(name_of(backend)));
    const std::string obstacle = unavailable_reason(backend);
    return obstacle.empty()
               ? run()
               : Outcome{check, std::string(name_of(backend)), Outcome::Status::skipped, obstacle};
  };

  std::ranges::for_each(text::run_suites(options.tokenizer), show);
  for (const Backend backend : options.backends) {
    show(on(backend, "vendor dot16", [&] { return check_dot16(vendor, backend); }));
  }
  for (const Backend backend : options.backends) {
    if (backend == Backend::scalar && !options.slow) continue;
    show(on(backend, "vendor indexer", [&] { return check_indexer(vendor, backend); }));
  }
  for (const std::string name : {"mini", "mini-layer-outputs", "long", "wide"}) {
    announce("vendor " + name);
    show(check_recording(vendor, name, name.starts_with("mini") || options.slow));
  }

  for (const Backend backend : options.backends) {
    std::vector<std::string> names{"mini",        "mini-bf16",        "mini-mtp",
                                   "mini-vision", "mini-vision-crop", "long",
                                   "wide",        "lean-vision",      "full"};
    std::erase_if(names, [&](const std::string& name) {
      return !is_wanted(effort_of_stored_run(name, backend));
    });
    const auto run = [&](const std::string& name) {
      return on(backend, "hashes " + name, [&] {
        return check_stored_run(options.golden / "digests" / (name + ".json"), backend);
      });
    };
    if (backend != Backend::scalar) {
      for (const std::string& name : names) show(run(name));
      continue;
    }
    std::vector<Outcome> outcomes(names.size());  // it has no threads, so its runs go side by side
    parallel_for(std::ssize(names), [&](Index i) { outcomes[i] = run(names[i]); });
    std::ranges::for_each(outcomes, show);
  }
}

}  // namespace step5
