// Reads and records traces. Link step5::golden.
//
//   const step5::Trace trace(path, config);
//   const step5::Rows rows = trace.find({3, step5::Tap::out})->read({0, 1});
//
// A Recorder takes an engine's taps, and writes a trace or a digest. To write a trace from your own
// engine, use step5_trace.h, which needs no library.
#pragma once

#include "golden/recorder.hpp"
#include "golden/trace.hpp"
#include "ref_cpu/base/error.hpp"
