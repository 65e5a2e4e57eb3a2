// A port's trace, read as rows of the model's taps.
#pragma once

#include "golden/trace_files.hpp"
#include "ref_cpu/model/engine.hpp"

namespace step5 {

/// One tap, gathered from all the trace's files. Values are read on demand.
class TraceTap {
 public:
  TraceTap(const Config& config, TapId id, Index tokens);

  void add(const TraceTensor& stored);

  /// As the trace spells it.
  const std::string& name() const { return name_; }
  const Positions& positions() const { return positions_; }
  DType storage(Index position) const { return row_at(position).type; }

  /// Rows in the reference's own form. Padding is dropped and non-candidate scores become zero.
  /// Each group's regions are made a sorted set that ends with the query's own where the trace may
  /// leave that out; a list that is too long, or has a wrong token count, ends in NaN.
  Rows read(const Positions& positions) const;

 private:
  struct StoredRow {
    const std::byte* data;
    DType type;
    Index width;
    bool plain_region_ids;
  };

  /// Rows at consecutive positions that also follow each other in a file.
  struct Run {
    StoredRow first;
    Index rows;
  };

  /// False if the position is taken.
  bool insert(Index position, const StoredRow& row);
  StoredRow row_at(Index position) const;
  void check_row(const TraceTensor& stored, const StoredRow& row, Index position) const;
  std::vector<Index> read_ids(const StoredRow& row) const;
  void read_scores(const StoredRow& row, Index position, std::span<float> scores) const;
  void read_regions(const StoredRow& row, Index position, std::span<float> regions) const;

  const Config& config_;
  TapId id_;
  Index tokens_;
  std::string name_;
  Index width_;
  std::map<Index, Run> runs_;  // by their first position
  Positions positions_;
};

class Trace {
 public:
  /// Validates names, types, shapes and positions. The config must outlive the trace.
  Trace(const Path& path, const Config& config);

  const Path& path() const { return files_.path(); }
  /// For the tower, the numbers of the patches.
  const std::vector<Token>& tokens() const { return tokens_; }
  const std::optional<ImageInput>& image() const { return files_.image(); }
  /// What the model's first op reads at these positions.
  Rows inputs_at(const Positions& positions) const;
  const std::map<TapId, TraceTap>& taps() const { return taps_; }
  /// Null when the trace has no row of the tap.
  const TraceTap* find(TapId id) const;
  /// One line for each tensor that was left out, with the nearest valid name.
  const std::vector<std::string>& warnings() const { return warnings_; }
  void release_pages() const { files_.release_pages(); }

 private:
  void require_router_ids() const;

  TraceFiles files_;
  std::vector<Token> tokens_;
  Rows image_rows_;
  std::map<TapId, TraceTap> taps_;
  std::vector<std::string> warnings_;
};

}  // namespace step5
