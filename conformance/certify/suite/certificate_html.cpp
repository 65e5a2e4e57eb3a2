// One self-contained page without scripts. Whatever came from the port goes through escaped().
#include <fmt/format.h>

#include "conformance/certify/suite/certificate.hpp"
#include "conformance/report/markup.hpp"
#include "golden/recorder.hpp"

namespace step5::certify {
namespace {

constexpr std::string_view page_style = R"(
:root { color-scheme: light dark; --line: #8884; }
body { font: 15px/1.5 system-ui, sans-serif; margin: 2rem auto; max-width: 68rem; padding: 0 1rem; }
h1 { margin: 0; font-size: 1.5rem; } h2 { margin: 2rem 0 .5rem; font-size: 1.15rem; }
p, td, summary { overflow-wrap: anywhere; } p { margin: .3rem 0; }
pre { white-space: pre-wrap; overflow-wrap: anywhere; margin: .4rem 0; padding: .5rem; background: #8881; }
pre, code { font-size: 13px; }
header { border-left: 6px solid var(--colour); padding: .6rem 1rem; background: #8881; }
.good { --colour: #2e7d5b; } .bad { --colour: #d1342f; } .open { --colour: #6e6e6e; }
.badge { display: inline-block; box-sizing: border-box; width: 7.5rem; border-radius: 4px; text-align: center;
         background: var(--colour); color: #fff; font-size: 13px; }
.open.badge { background: none; color: inherit; border: 1px dashed; }
details { border-bottom: 1px solid var(--line); } details table { margin: 0 0 .8rem 1rem; width: calc(100% - 1rem); }
summary { padding: .3rem 0; cursor: pointer; } summary b { display: inline-block; width: 9rem; }
summary .badge { margin-right: .8rem; }
table { border-collapse: collapse; width: 100%; }
th, td { text-align: left; vertical-align: top; padding: .2rem .6rem .2rem 0; border-top: 1px solid var(--line); }
th { font-weight: normal; white-space: nowrap; width: 13rem; } td.narrow { width: 8rem; }
)";

std::string badge(bool is_good, bool is_bad, std::string_view label) {
  const std::string_view kind = is_good ? "good" : is_bad ? "bad" : "open";
  return fmt::format(R"(<span class="badge {}">{}</span>)", kind, label);
}

std::string link_to(const Path& path, std::string_view label) {
  std::string address;
  for (const unsigned char c : path.string()) {
    const bool is_plain = std::isalnum(c) != 0 || c == '/' || c == '.' || c == '-';
    address += is_plain ? std::string(1, static_cast<char>(c)) : fmt::format("%{:02X}", c);
  }
  return fmt::format(R"( <a href="{}">{}</a>)", address, label);
}

std::string table_row(std::string_view name, std::string_view html) {
  return fmt::format("<tr><th>{}<td>{}</tr>\n", escaped(name), html);
}

std::string case_html(const CaseResult& result, const Path& folder) {
  std::string text = escaped(result.detail);
  if (!result.log.empty()) text += link_to(folder / result.log, "log");
  if (result.first) text += link_to(folder / result.job / "check.html", "report");
  for (const std::string& block : {result.evidence, result.log_tail}) {
    if (!block.empty()) text += fmt::format("<pre>{}</pre>", escaped(block));
  }
  return fmt::format("<tr><th>{}<td class=narrow>{}<td>{}</tr>\n", escaped(result.name),
                     badge(result.status == CaseResult::Status::passed,
                           result.status == CaseResult::Status::failed, result.label()),
                     text);
}

std::string areas_html(const Certificate& certificate, const Path& folder) {
  std::string html = "<h2>Areas</h2>\n";
  bool has_opened = false;
  for (const AreaResult& result : certificate.areas) {
    const bool is_certified = result.status() == AreaResult::Status::certified;
    const bool has_failed = result.status() == AreaResult::Status::failed;
    const bool opens = has_failed && !std::exchange(has_opened, true);
    html += fmt::format(
        "<details{}><summary><b>{}</b>{}{}</summary><table>\n", opens ? " open" : "",
        result.area->name,
        badge(is_certified, has_failed,
              is_certified ? name_of(result.verdict().value()) : name_of(result.status())),
        is_certified ? std::string(result.area->what) : escaped(result.summary()));
    for (const CaseResult& each : result.cases) html += case_html(each, folder);
    html += "</table></details>\n";
  }
  return html;
}

std::string coverage_html(const Certificate& certificate) {
  std::string html =
      fmt::format("<h2>Coverage</h2><p>{} of the {} catalogued faults are ruled out.</p><table>\n",
                  catalogue().size() - certificate.not_ruled_out.size(), catalogue().size());
  if (const std::vector<Tap> taps = certificate.missing_taps(); !taps.empty()) {
    html += table_row("Taps left out", fmt::format("{}", fmt::join(names_of(taps), ", ")));
  }
  std::map<std::string, std::vector<std::string>> by_reason;
  for (const auto& [fault, reason] : certificate.not_ruled_out) by_reason[reason].push_back(fault);
  for (const auto& [reason, faults] : by_reason) {
    html +=
        table_row("Not ruled out", fmt::format("{}: <i>{}</i>", fmt::join(faults, ", "), reason));
  }
  return html + "</table>\n";
}

std::string files_html(const FixtureRecord& record) {
  std::string html;
  for (const auto& [name, hash] : record.hashes) {
    html += fmt::format("<code>{}</code> {}<br>", hash, escaped(name));
  }
  return html;
}

std::string weights_html(const Certificate& certificate) {
  std::string html = "<h2>Fixtures, by XXH3</h2><table>\n";
  for (const FixtureRecord& record : certificate.fixtures)
    html += table_row(record.name, files_html(record));
  for (const auto& [files, furthest] : certificate.own_weights) {
    html += table_row("The port's own " + files.name,
                      fmt::format("{}Off by at most {:.1e} {}", files_html(files),
                                  furthest.relative_error, escaped(furthest.tensor)));
  }
  return html + "</table>\n";
}

std::string setting_html(const Certificate& certificate) {
  std::string html = "<h2>What was run</h2><table>\n";
  html += table_row("Command", "<code>" + escaped(shell_text(certificate.command)) + "</code>");
  for (const auto& [name, version] : certificate.port_versions) {
    html += table_row("Reported version", escaped(fmt::format("{} {}", name, version)));
  }
  html += table_row("Harness",
                    fmt::format("step5 {}; arithmetic {}, trace {}, protocol {}", STEP5_VERSION,
                                arithmetic_version, trace_version, protocol_version));
  html += table_row("Date", certificate.date);
  html += table_row("Weights",
                    fmt::format("Synthetic, at {} widths, from seed {}",
                                certificate.real_widths ? "the real" : "narrow", certificate.seed));
  html += table_row("Tokenizer", escaped(certificate.tokenizer));
  html += table_row("Required", name_of(certificate.required));
  for (const std::string& line : declarations(certificate.profile)) {
    html += table_row("The profile declares", escaped(line));
  }
  for (const std::string& warning : certificate.warnings) {
    html += table_row("Warning", escaped(warning));
  }
  return html + "</table>\n";
}

}  // namespace

std::string certificate_html(const Certificate& certificate, const Path& folder) {
  return fmt::format(R"(<!doctype html>
<html lang=en><meta charset=utf-8><meta name=viewport content="width=device-width">
<meta http-equiv=Content-Security-Policy content="default-src 'none'; style-src 'unsafe-inline'">
<title>step5 certificate: {0}</title><style>{1}</style>
<header class={2}><p>A port of Step-5-Preview, on synthetic weights</p><h1>{0}</h1>
<p><b>Long contexts: {3}.</b> {4}</p></header>
{5}{6}{7}{8}</html>
)",
                     escaped(headline(certificate)), page_style,
                     certificate.passed() ? "good" : "bad", name_of(certificate.long_contexts()),
                     describe(certificate.long_contexts()), areas_html(certificate, folder),
                     coverage_html(certificate), setting_html(certificate),
                     weights_html(certificate));
}

}  // namespace step5::certify
