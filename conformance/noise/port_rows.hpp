// The port's trace, in the memory of an FP32 machine.
#pragma once

#include "conformance/noise/manner.hpp"
#include "conformance/replay/evidence.hpp"

namespace step5::noise {

class PortRows {
 public:
  PortRows(const Evidence& evidence, Workbench& bench) : evidence_(evidence), bench_(bench) {}

  /// The node's rows that are finite, or a valid choice. The others count as gaps.
  const Positions& usable(NodeId node) { return survey(node).usable; }
  /// The significant bits that a usable row's values need.
  int digits(NodeId node, Index position);
  /// The narrowest type that the node's rows are stored in, if it is narrower than the tap's own.
  fp32::Rounding storage(NodeId node);

  /// Usable rows. A choice of regions becomes a row of 0 and 1 for each group.
  Value rows(NodeId node, const Positions& positions);
  /// The same as an input of a rerun: with a key, any values that the stored ones stand for.
  Value inputs(NodeId node, const Positions& positions, std::uint32_t key);

  void drop_before(NodeId node) { held_.erase(held_.begin(), held_.lower_bound(node)); }

 private:
  struct Survey {
    Positions usable;
    std::vector<std::int8_t> digits;
    fp32::Rounding storage;
  };

  const Survey& survey(NodeId node);

  const Evidence& evidence_;
  Workbench& bench_;
  std::map<NodeId, Survey> surveys_;
  std::map<NodeId, Value> held_;
};

}  // namespace step5::noise
