// The error by layer and position, as SVG. A line has one path for each shade, which keeps the
// picture of 92 layers under 300 KB.
#include <fmt/format.h>

#include "conformance/report/report.hpp"

namespace step5 {
namespace {

struct Shade {
  double below;  ///< in units of the noise
  std::string_view label;
  std::string_view colour;
};

/// They get darker, so that the order shows without colour. Correct rows seldom pass 2.5.
constexpr std::array<Shade, 6> shades{{{1.5, "under 1.5", "#e3f1e9"},
                                       {2.5, "1.5–2.5", "#b5dcc7"},
                                       {4, "2.5–4", "#f2d06b"},
                                       {8, "4–8", "#ee9440"},
                                       {32, "8–32", "#d1342f"},
                                       {HUGE_VAL, "over 32", "#5c0d2e"}}};

constexpr double picture_width = 1100;
constexpr double label_width = 130;
constexpr double mark_width = 100;
constexpr double axis_height = 22;
constexpr double label_height = 13;
constexpr double plot_width = picture_width - label_width - mark_width;

/// Null where no row was judged.
const Shade* shade_of(double ratio) {
  if (ratio < 0) return nullptr;
  return std::ranges::find_if(shades.begin(), shades.end() - 1,
                              [&](const Shade& shade) { return ratio < shade.below; });
}

/// Bin i is the unit square at x = i.
std::string bins_of(const std::vector<double>& ratios) {
  std::map<const Shade*, std::string> paths;
  for (std::size_t first = 0, end = 0; first < ratios.size(); first = end) {
    const Shade* shade = shade_of(ratios[first]);
    while (end < ratios.size() && shade_of(ratios[end]) == shade) ++end;
    if (shade != nullptr) paths[shade] += fmt::format("M{0} 0H{1}V1H{0}", first, end);
  }
  std::string svg;
  for (const auto& [shade, path] : paths) {
    svg += fmt::format(R"(<path fill="{}" d="{}"/>)", shade->colour, path);
  }
  return svg;
}

std::string line_of(const TapResult& tap, double top, double height, bool is_labelled) {
  const NoiseLevels& levels = tap.levels.value();
  const std::string name = tap.id.name();
  const double middle = top + height / 2;
  std::string svg = fmt::format(
      R"svg(<a href="#{0}"><title>{0}: {1}; the median row is at {2:.2g} times the noise</title>)svg"
      R"svg(<g transform="translate({3} {4}) scale({5:.5g} {6})">)svg"
      R"svg(<rect width="{7}" height="1" fill="#8882"/>{8}</g>)svg",
      name, name_of(tap.verdict), levels.error, label_width, top,
      plot_width / static_cast<double>(std::max<std::size_t>(levels.by_position.size(), 1)),
      height - 1, levels.by_position.size(), bins_of(levels.by_position));
  if (is_labelled) {
    svg += fmt::format(R"(<text x="{}" y="{}" text-anchor="end">{}</text>)", label_width - 6,
                       middle, name);
  }
  if (tap.verdict > Verdict::conformant) {
    svg += fmt::format(R"(<text class="{0}" x="{1}" y="{2}">◀ {0}</text>)", name_of(tap.verdict),
                       label_width + plot_width + 3, middle);
  }
  return svg + "</a>\n";
}

std::string axis_of(Index tokens) {
  constexpr Index most_ticks = 12;
  Index step = 1;
  for (int i = 0; step * most_ticks < tokens; ++i) step = i % 3 == 1 ? step * 5 / 2 : step * 2;
  std::string svg =
      fmt::format(R"(<text x="{}" y="8" text-anchor="end">position</text>)", label_width - 16);
  for (Index position = 0; position < tokens; position += step) {
    const double x =
        label_width + plot_width * static_cast<double>(position) / static_cast<double>(tokens);
    svg += fmt::format(
        R"(<text x="{0:.1f}" y="8" text-anchor="middle">{1}</text><path d="M{0:.1f} 15h1v6h-1"/>)",
        x, position);
  }
  return svg;
}

}  // namespace

std::string noise_picture(const Report& report) {
  std::vector<const TapResult*> lines;
  for (const TapResult& tap : report.taps) {
    if (tap.levels) lines.push_back(&tap);
  }
  if (lines.empty()) return "";
  const double height = std::clamp(std::floor(640 / static_cast<double>(lines.size())), 7.0, 20.0);
  const auto label_every = static_cast<std::size_t>(std::ceil(label_height / height));

  std::string html = R"(<h2>Error by layer and position</h2>
<p>The worst row's error in each range of positions, in units of a correct port's noise. A tap can
also fail by the direction of an error that is too small to show here. Click a line for its details.
</p><p class=legend>)";
  for (const Shade& shade : shades) {
    html += fmt::format(R"(<span class=cell style="background:{}">&nbsp;</span>{})", shade.colour,
                        shade.label);
  }
  html += fmt::format(R"(<span class=cell style="background:#8882">&nbsp;</span>not judged</p>
<svg class=picture viewBox="0 0 {} {}" role=img aria-label="Error by layer and position">{})",
                      picture_width, axis_height + height * static_cast<double>(lines.size()) + 6,
                      axis_of(report.tokens));
  for (std::size_t i = 0; i < lines.size(); ++i) {
    html += line_of(*lines[i], axis_height + height * static_cast<double>(i), height,
                    i % label_every == 0);
  }
  return html + "</svg>\n";
}

}  // namespace step5
