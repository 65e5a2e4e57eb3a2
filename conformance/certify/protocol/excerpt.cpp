#include "conformance/certify/protocol/excerpt.hpp"

#include <fmt/core.h>

#include "golden/trace_layout.hpp"
#include "ref_cpu/base/folder.hpp"

namespace step5::certify {
namespace {

/// Rows of one tap that are stored alike, by position.
struct Piece {
  Tap tap;
  DType type;
  Index width;
  std::map<Index, const std::byte*> rows;
};

/// A port that writes a file for each pass may store one tap in several widths or types. A file
/// can hold only one of them.
using Sheet = std::map<std::string, Piece>;

Piece& piece_for(std::vector<Sheet>& sheets, const TraceTensor& stored, Index width) {
  const TensorSpec& spec = stored.tensor->spec;
  for (std::size_t i = 0;; ++i) {
    if (i == sheets.size()) sheets.emplace_back();
    Piece& piece =
        sheets[i].try_emplace(spec.name, Piece{stored.id->tap, spec.type, width}).first->second;
    if (piece.type == spec.type && piece.width == width) return piece;
  }
}

Shape shape_of(const Piece& piece, const Config& config) {
  const Index groups = config.heads.groups;
  const bool is_by_group = piece.tap == Tap::region_scores || piece.tap == Tap::regions;
  const Index rows = std::ssize(piece.rows);
  return is_by_group ? Shape{rows, groups, piece.width / groups} : Shape{rows, piece.width};
}

void write_sheet(const Sheet& sheet, const Trace& trace, const Config& config, const Path& path) {
  std::vector<TensorSpec> specs;
  for (const auto& [name, piece] : sheet) {
    specs.push_back({name, piece.type, shape_of(piece, config)});
    specs.push_back({name + ".positions", DType::i64, {std::ssize(piece.rows)}});
  }
  TraceWriter file(path, specs, config, trace.tokens(), trace.image());
  for (const auto& [name, piece] : sheet) {
    Positions positions;
    for (const auto& [position, data] : piece.rows) {
      positions.push_back(position);
      file.append(name, std::span(data, piece.width * size_of(piece.type)));
    }
    file.append(name + ".positions", std::as_bytes(std::span(positions)));
  }
  file.commit();
}

void add_rows(std::vector<Sheet>& sheets, const TraceFiles& files, const Config& config,
              const RowsByTap& rows) {
  const Index tokens = config.is_tower() ? config.max_positions : std::ssize(files.tokens());
  for (const TraceTensor& stored : files.tensors()) {
    const auto wanted = stored.id ? rows.find(*stored.id) : rows.end();
    if (wanted == rows.end() || stored.tensor->spec.elements() == 0) continue;
    const TapLayout layout = layout_of(stored, config, tokens);
    const Index row_bytes = layout.width * size_of(stored.tensor->spec.type);
    for (Index i = 0; i < std::ssize(layout.positions); ++i) {
      if (!std::ranges::binary_search(wanted->second, layout.positions[i])) continue;
      piece_for(sheets, stored, layout.width).rows[layout.positions[i]] =
          stored.tensor->data + i * row_bytes;
    }
  }
}

void write_sheets(const std::vector<Sheet>& sheets, const Trace& trace, const Config& config,
                  const Path& folder) {
  make_folder(folder);
  for (std::size_t i = 0; i < sheets.size(); ++i) {
    const std::string name = i == 0 ? "found" : fmt::format("found-{}", i + 1);
    write_sheet(sheets[i], trace, config, folder / (name + ".safetensors"));
  }
}

}  // namespace

void write_excerpt(const Trace& trace, const Config& config, const RowsByTap& rows,
                   const Path& folder) {
  const TraceFiles files(trace.path(), std::ssize(config.layers));
  std::vector<Sheet> sheets;
  add_rows(sheets, files, config, rows);
  write_sheets(sheets, trace, config, folder);
}

void write_with_prefix(const Trace& trace, const Trace& donor, Index tokens, const Config& config,
                       const Path& folder) {
  RowsByTap own;
  for (const auto& [id, tap] : trace.taps()) own[id] = tap.positions();
  RowsByTap borrowed;
  for (const auto& [id, tap] : donor.taps()) {
    // A tap that the trace lacks would pass for one that it has.
    if (!own.contains(id) && id.tap != Tap::summaries) continue;
    borrowed[id] = without(position_range(0, row_count(config, id.tap, tokens)), own[id]);
  }
  const TraceFiles own_files(trace.path(), std::ssize(config.layers));
  const TraceFiles donor_files(donor.path(), std::ssize(config.layers));
  std::vector<Sheet> sheets;
  add_rows(sheets, own_files, config, own);
  add_rows(sheets, donor_files, config, borrowed);
  write_sheets(sheets, trace, config, folder);
}

}  // namespace step5::certify
