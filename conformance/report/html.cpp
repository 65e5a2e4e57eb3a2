// One self-contained page. It has no script: a cell of the map is a link to its details.
#include <fmt/format.h>

#include <set>

#include "conformance/report/markup.hpp"
#include "conformance/report/report.hpp"

namespace step5 {
namespace {

constexpr std::string_view style_sheet = R"(
:root { color-scheme: light dark; --line: #8884; --exact: #2e7d5b; --conformant: #8fcfae;
        --approximate: #f0b429; --wrong: #d1342f; }
body { font: 15px/1.5 system-ui, sans-serif; margin: 2rem auto 16rem; max-width: 72rem; padding: 0 1rem; }
h1 { margin-bottom: 0; } h2 { margin: 2rem 0 .5rem; font-size: 1.15rem; }
pre { white-space: pre-wrap; overflow-wrap: anywhere; margin: .5rem 0; font-size: 13px; }
p { overflow-wrap: anywhere; }
.first { border-left: 4px solid var(--colour); padding: .25rem 1rem; background: #8881; }
.exact { --colour: var(--exact); } .conformant { --colour: var(--conformant); }
.approximate { --colour: var(--approximate); } .wrong { --colour: var(--wrong); }
.scroll { overflow-x: auto; }
.map { border-spacing: 2px; font-size: 12px; }
.map th { font-weight: normal; text-align: right; padding-right: .4rem; white-space: nowrap; }
.map thead th { writing-mode: vertical-rl; padding: 0 0 .3rem; }
.map td { padding: 0; background: #8881; min-width: 21px; }
.cell { display: block; width: 21px; height: 21px; background: var(--colour); color: #111;
        text-align: center; text-decoration: none; font: bold 12px/21px sans-serif; border-radius: 3px; }
.cell.wrong, .cell.exact { color: #fff; } .cell:hover, .cell:focus { outline: 2px solid; }
.legend .cell { display: inline-block; vertical-align: middle; margin: 0 .3rem 0 .8rem; }
.detail { display: none; position: fixed; inset: auto 0 0; max-height: 40vh; overflow: auto;
          padding: .5rem 2rem; background: Canvas; border-top: 4px solid var(--colour); }
.detail:target { display: block; } .detail a { float: right; }
.list { border-collapse: collapse; width: 100%; }
.list th, .list td { text-align: left; padding: .15rem .6rem; border-bottom: 1px solid var(--line); }
.list .bars { width: 60%; } .bar { height: 7px; margin: 2px 0; min-width: 1px; }
.picture { width: 100%; font-size: 12px; fill: currentColor; shape-rendering: crispEdges; }
.picture text { dominant-baseline: central; } .picture a { color: inherit; }
.picture .wrong, .picture .approximate { fill: var(--colour); font-weight: bold; }
.picture a:hover g { opacity: .6; }
.own { background: #3572c6; } .inherited { background: #999; }
.key { display: inline-block; width: 1.5rem; margin: 0 .3rem 0 .6rem; }
)";

/// Colour is not the only sign.
std::string_view mark(Verdict verdict) {
  constexpr std::array<std::string_view, 4> marks{"=", "", "~", "✕"};
  return marks.at(static_cast<int>(verdict));
}

std::string map_of(const Report& report) {
  std::set<Tap> columns;
  std::map<Index, std::map<Tap, const TapResult*>> rows;
  for (const TapResult& tap : report.taps) {
    columns.insert(tap.id.tap);
    rows[tap.id.layer][tap.id.tap] = &tap;
  }

  std::string html = "<h2>Layers by op</h2><p class=legend>Click a cell for its details.";
  for (const Verdict v :
       {Verdict::exact, Verdict::conformant, Verdict::approximate, Verdict::wrong}) {
    html += fmt::format(R"(<span class="cell {0}">{1}</span>{0})", name_of(v), mark(v));
  }
  html += "</p><div class=scroll><table class=map><thead><tr><th></th>";
  for (const Tap tap : columns) html += fmt::format("<th>{}</th>", name_of(tap));
  html += "</tr></thead>\n";
  for (const auto& [layer, taps] : rows) {
    const std::string label =
        layer == report.model_layers ? "output" : fmt::format("layer {}", layer);
    html += fmt::format("<tr><th>{}</th>", layer < 0 ? "input" : label);
    for (const Tap tap : columns) {
      const auto found = taps.find(tap);
      html +=
          found == taps.end()
              ? "<td></td>"
              : fmt::format(R"(<td><a class="cell {0}" href="#{1}" title="{1}: {0}">{2}</a></td>)",
                            name_of(found->second->verdict), found->second->id.name(),
                            mark(found->second->verdict));
    }
    html += "</tr>\n";
  }
  return html + "</table></div>\n";
}

std::string details_of(const Report& report) {
  std::string html;
  for (const TapResult& tap : report.taps) {
    const auto finding = std::ranges::find(report.findings, tap.id, &Finding::id);
    std::string text = finding != report.findings.end()
                           ? finding_text(*finding)
                           : fmt::format("{} at {}\n", name_of(tap.verdict), tap.tap);
    text += fmt::format("  {} rows{}; relative error {:.1e}; {:.2f}% of elements differ; {} flips",
                        tap.rows, tap.across_gap ? ", across a gap" : "", tap.relative_error,
                        100 * tap.share_differing, tap.flips);
    if (tap.levels) {
      text +=
          fmt::format("; noise is {:.2g}% of the update, and the median error {:.2g} times that",
                      100 * tap.levels->noise, tap.levels->error);
    }
    if (tap.weight_error)
      text += fmt::format("; its weights change it by {:.1e}", *tap.weight_error);
    html += fmt::format(
        R"(<div class="detail {}" id="{}"><a href="#close">close</a><pre>{}</pre></div>)",
        name_of(tap.verdict), tap.id.name(), escaped(text));
  }
  return html;
}

std::string drift_of(const Report& report) {
  if (report.drift.empty()) return "";
  // Five decades, from 1e-5 to 1.
  const auto bar = [](std::string_view kind, double error) {
    const double width = error > 0 ? std::clamp(20 * (std::log10(error) + 5), 0.0, 100.0) : 0;
    return fmt::format(R"(<div class="bar {}" style="width:{:.0f}%"></div>)", kind, width);
  };
  std::string html = R"(<h2>Own against inherited error</h2>
<p>Relative error in each layer's output, on a logarithmic scale from 1e-5 to 1.
<br><span class="bar key own"></span>Own: against the reference run from the port's input to the layer.
<br><span class="bar key inherited"></span>Inherited: what that input had already changed.</p>
<table class=list><tr><th>Layer<th>Own<th>Inherited<th class=bars></tr>)";
  for (const LayerDrift& layer : report.drift) {
    html += fmt::format("<tr><td>{}<td>{:.1e}<td>{:.1e}<td>{}{}</tr>\n", layer.layer, layer.own,
                        layer.inherited, bar("own", layer.own), bar("inherited", layer.inherited));
  }
  return html + "</table>\n";
}

std::string coverage_of(const Report& report) {
  if (!report.blind_spots) return "";
  std::string html = fmt::format("<h2>Coverage</h2><p>{}</p>", escaped(sensitivity_text(report)));
  if (report.blind_spots->empty()) return html + "<p>Any catalogued fault would have shown.</p>";
  html +=
      "<h2>Faults that might not have shown</h2><table class=list><tr><th>Fault<th>Why<th>Taps to "
      "add</tr>\n";
  for (const BlindSpot& spot : *report.blind_spots) {
    html += fmt::format("<tr><td>{}<td>{}<td>{}</tr>\n", spot.fault->id, spot.reason,
                        fmt::join(names_of(spot.add), ", "));
  }
  return html + "</table>\n";
}

}  // namespace

std::string html_report(const Report& report, Verdict required) {
  std::string summary;
  for (const std::string& warning : report.warnings) {
    summary += fmt::format("<p><b>Warning:</b> {}</p>\n", escaped(warning));
  }
  if (const std::string terms = terms_text(report, false); !terms.empty()) {
    summary += fmt::format("<pre>{}</pre>\n", escaped(terms));
  }
  if (const Finding* first = report.first()) {
    summary += fmt::format(R"(<div class="first {}"><pre>{}</pre></div>)", name_of(first->verdict),
                           escaped(finding_text(*first)));
  }
  return fmt::format(R"(<!doctype html>
<html lang=en><meta charset=utf-8><meta name=viewport content="width=device-width">
<meta http-equiv=Content-Security-Policy content="default-src 'none'; style-src 'unsafe-inline'">
<title>step5 check: {0}</title><style>{1}</style>
<h1>{2}: {0}</h1>
<p>{3} against {4}: {5} taps over {6} tokens; {7} required.</p>
{8}{9}{10}{11}{12}{13}
</html>
)",
                     name_of(report.verdict), style_sheet,
                     report.verdict <= required ? "Passed" : "Failed", escaped(report.trace),
                     escaped(report.model), report.taps.size(), report.tokens, name_of(required),
                     summary, noise_picture(report), map_of(report), drift_of(report),
                     coverage_of(report), details_of(report));
}

}  // namespace step5
