/* Writes traces and weight overlays for the step5 harness. C99 or C++, standard library only.
 *
 *   step5_writer trace;
 *   step5_open(&trace, "port.safetensors");
 *   step5_tokens(&trace, ids, count);
 *   step5_tap(&trace, layer, "q_proj", STEP5_BF16, q, first_position, rows, heads * head_dim);
 *   if (step5_commit(&trace) != 0) fprintf(stderr, "%s\n", trace.error);
 *
 * Data is copied to disk at once, so buffers may be reused. It must be contiguous, little-endian
 * and in host memory. After the first error the calls do nothing, and step5_commit reports it.
 * The file appears whole or not at all. A writer serves one thread at a time.
 */
#ifndef STEP5_TRACE_H
#define STEP5_TRACE_H

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* NOLINTBEGIN(modernize-*): this is C too */

/* clang-format off */
typedef enum {
  STEP5_F64, STEP5_F32, STEP5_F16, STEP5_BF16, STEP5_E4M3, STEP5_E5M2,
  STEP5_I64, STEP5_I32, STEP5_I16, STEP5_I8, STEP5_U64, STEP5_U32, STEP5_U16, STEP5_U8
} step5_type;
/* clang-format on */

/* The layer of `embed`, `final_norm` and `logits`. */
#define STEP5_NO_LAYER (-1)

typedef struct {
  char error[512]; /* empty while all is well; the other fields are private */
  char* path;
  char* partial_path;
  char* spool_path;
  FILE* spool;
  struct step5_piece_* pieces;
  size_t count, capacity;
} step5_writer;

/* Starts a file. Always end with step5_commit or step5_discard. */
static inline void step5_open(step5_writer* writer, const char* path);

/* Appends input ids. */
static inline void step5_tokens(step5_writer* writer, const int32_t* ids, int64_t count);

/* Adds [rows, width] values for the positions from `first` on (regions, for `summaries`). Calls for
 * one tap are joined, so call it for each prefill chunk and each decode step. */
static inline void step5_tap(step5_writer* writer, int layer, const char* tap, step5_type type,
                             const void* data, int64_t first, int64_t rows, int64_t width);

/* The same for [rows, groups, length] values, where `length` may change from call to call:
 * `region_scores` and `region_ids`. Shorter lists are padded, ids with -1. */
static inline void step5_tap_lists(step5_writer* writer, int layer, const char* tap,
                                   step5_type type, const void* data, int64_t first, int64_t rows,
                                   int64_t groups, int64_t length);

/* Adds a whole tensor of 1 to 4 axes: for an overlay, a weight under the checkpoint's name. */
static inline void step5_tensor(step5_writer* writer, const char* name, step5_type type,
                                const void* data, const int64_t* shape, int axes);

/* Writes the file and frees the writer. Returns 0, or -1 with the reason in `error`. */
static inline int step5_commit(step5_writer* writer);

/* Frees the writer and writes nothing. Harmless after step5_commit. */
static inline void step5_discard(step5_writer* writer);

/* The rest is the implementation. Each call puts a piece in a spool file, and step5_commit sorts
 * the pieces by name and joins them along the first axis. */

typedef enum { STEP5_WHOLE_, STEP5_APPENDED_, STEP5_ROWS_, STEP5_LISTS_ } step5_kind_;

typedef struct step5_piece_ {
  char name[96];
  step5_kind_ kind;
  step5_type type;
  int axes;
  int64_t shape[4];
  int64_t first;
  size_t order;
  fpos_t place;
} step5_piece_;

static inline int step5_size_(step5_type type) { return "84221184218421"[type] - '0'; }

static inline const char* step5_type_name_(step5_type type) {
  static const char* const names[] = {"F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2", "I64",
                                      "I32", "I16", "I8",  "U64",  "U32",     "U16",     "U8"};
  return names[type];
}

static inline void step5_fail_(step5_writer* writer, const char* item, const char* problem) {
  if (writer->error[0]) return;
  snprintf(writer->error, sizeof writer->error, "%.280s: %.96s: %.120s",
           writer->path ? writer->path : "step5_writer", item, problem);
}

static inline void step5_check_io_(step5_writer* writer, int succeeded) {
  if (!succeeded) step5_fail_(writer, "cannot write", strerror(errno));
}

/* -1 for a negative axis or an overflow. */
static inline int64_t step5_bytes_(const step5_piece_* piece) {
  int64_t bytes = step5_size_(piece->type);
  for (int axis = 0; axis < piece->axes; ++axis) {
    const int64_t length = piece->shape[axis];
    if (length < 0 || (length > 0 && bytes > INT64_MAX / length)) return -1;
    bytes *= length;
  }
  return bytes;
}

static inline char* step5_concat_(const char* path, const char* suffix) {
  const size_t size = strlen(path) + strlen(suffix) + 1;
  char* joined = (char*)malloc(size);
  if (joined) snprintf(joined, size, "%s%s", path, suffix);
  return joined;
}

static inline void step5_open(step5_writer* writer, const char* path) {
  memset(writer, 0, sizeof *writer);
  writer->path = step5_concat_(path, "");
  writer->partial_path = step5_concat_(path, ".partial");
  writer->spool_path = step5_concat_(path, ".spool");
  if (writer->path && writer->partial_path && writer->spool_path) {
    writer->spool = fopen(writer->spool_path, "w+b");
  }
  step5_check_io_(writer, writer->spool != NULL);
  if (writer->spool) remove(writer->spool_path); /* so that a crash leaves nothing */
}

static inline step5_piece_* step5_new_piece_(step5_writer* writer) {
  if (writer->count == writer->capacity) {
    const size_t capacity = 2 * writer->capacity + 64;
    void* grown = realloc(writer->pieces, capacity * sizeof(step5_piece_));
    step5_check_io_(writer, grown != NULL);
    if (!grown) return NULL;
    writer->pieces = (step5_piece_*)grown;
    writer->capacity = capacity;
  }
  step5_piece_* piece = &writer->pieces[writer->count];
  memset(piece, 0, sizeof *piece);
  piece->order = writer->count++;
  return piece;
}

static inline void step5_add_(step5_writer* writer, step5_kind_ kind, int layer, const char* name,
                              step5_type type, const void* data, int64_t first,
                              const int64_t* shape, int axes) {
  static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-";
  if (!writer->spool) step5_fail_(writer, name, "the writer is not open");
  if ((unsigned)type > STEP5_U8) step5_fail_(writer, name, "expected a step5_type");
  if (axes < 1 || axes > 4) step5_fail_(writer, name, "expected 1 to 4 axes");
  if (first < 0) step5_fail_(writer, name, "expected a position of 0 or more");
  if (!name[0] || strlen(name) > 76 || name[strspn(name, plain)]) {
    step5_fail_(writer, name, "expected a name of 1 to 76 letters, digits, '_', '.' and '-'");
  }
  step5_piece_* piece = writer->error[0] ? NULL : step5_new_piece_(writer);
  if (!piece) return;

  if (layer < 0) {
    snprintf(piece->name, sizeof piece->name, "%.76s", name);
  } else {
    snprintf(piece->name, sizeof piece->name, "layers.%d.%.76s", layer, name);
  }
  piece->kind = kind;
  piece->type = type;
  piece->first = first;
  piece->axes = axes;
  memcpy(piece->shape, shape, (size_t)axes * sizeof *shape);
  const int64_t bytes = step5_bytes_(piece);
  if (bytes < 0 || (bytes > 0 && !data)) {
    step5_fail_(writer, piece->name, "expected data, and a shape that fits in memory");
    return;
  }
  step5_check_io_(writer, fgetpos(writer->spool, &piece->place) == 0);
  if (bytes > 0) step5_check_io_(writer, fwrite(data, (size_t)bytes, 1, writer->spool) == 1);
}

static inline void step5_tokens(step5_writer* writer, const int32_t* ids, int64_t count) {
  step5_add_(writer, STEP5_APPENDED_, STEP5_NO_LAYER, "tokens", STEP5_I32, ids, 0, &count, 1);
}

static inline void step5_tap(step5_writer* writer, int layer, const char* tap, step5_type type,
                             const void* data, int64_t first, int64_t rows, int64_t width) {
  const int64_t shape[] = {rows, width};
  if (rows != 0) step5_add_(writer, STEP5_ROWS_, layer, tap, type, data, first, shape, 2);
}

static inline void step5_tap_lists(step5_writer* writer, int layer, const char* tap,
                                   step5_type type, const void* data, int64_t first, int64_t rows,
                                   int64_t groups, int64_t length) {
  const int64_t shape[] = {rows, groups, length};
  if (rows != 0) step5_add_(writer, STEP5_LISTS_, layer, tap, type, data, first, shape, 3);
}

static inline void step5_tensor(step5_writer* writer, const char* name, step5_type type,
                                const void* data, const int64_t* shape, int axes) {
  step5_add_(writer, STEP5_WHOLE_, STEP5_NO_LAYER, name, type, data, 0, shape, axes);
}

static inline int step5_compare_(const void* left, const void* right) {
  const step5_piece_* a = (const step5_piece_*)left;
  const step5_piece_* b = (const step5_piece_*)right;
  const int by_name = strcmp(a->name, b->name);
  return by_name != 0 ? by_name : (a->order > b->order) - (a->order < b->order);
}

/* Describes the tensor whose pieces start at `begin`, and returns where they end. */
static inline size_t step5_join_(step5_writer* writer, size_t begin, step5_piece_* whole) {
  size_t end = begin + 1;
  *whole = writer->pieces[begin];
  for (; end < writer->count && strcmp(writer->pieces[end].name, whole->name) == 0; ++end) {
    const step5_piece_* piece = &writer->pieces[end];
    if (whole->kind == STEP5_WHOLE_ || piece->kind != whole->kind) {
      step5_fail_(writer, whole->name, "was added twice");
    } else if (piece->type != whole->type || piece->shape[1] != whole->shape[1]) {
      step5_fail_(writer, whole->name, "expected the same type and width in every call");
    }
    whole->shape[0] += piece->shape[0];
    if (piece->shape[2] > whole->shape[2]) whole->shape[2] = piece->shape[2];
  }
  return end;
}

static inline void step5_describe_(FILE* file, const step5_piece_* tensor, const char* suffix,
                                   int64_t* offset) {
  fprintf(file, ",\"%s%s\":{\"dtype\":\"%s\",\"shape\":", tensor->name, suffix,
          step5_type_name_(tensor->type));
  for (int axis = 0; axis < tensor->axes; ++axis) {
    fprintf(file, "%c%" PRId64, axis == 0 ? '[' : ',', tensor->shape[axis]);
  }
  fprintf(file, "],\"data_offsets\":[%" PRId64 ",%" PRId64 "]}", *offset,
          *offset + step5_bytes_(tensor));
  *offset += step5_bytes_(tensor);
}

static inline void step5_copy_(step5_writer* writer, FILE* file, const step5_piece_* piece,
                               int64_t padded_length) {
  const int64_t lists = piece->kind == STEP5_LISTS_ ? piece->shape[0] * piece->shape[1] : 1;
  const int64_t padding = (padded_length - piece->shape[2]) * step5_size_(piece->type);
  char buffer[1 << 14];
  step5_check_io_(writer, fsetpos(writer->spool, &piece->place) == 0);
  for (int64_t list = 0; list < lists; ++list) {
    for (size_t left = (size_t)(step5_bytes_(piece) / lists); left > 0 && !writer->error[0];) {
      const size_t size = left < sizeof buffer ? left : sizeof buffer;
      step5_check_io_(
          writer, fread(buffer, size, 1, writer->spool) == 1 && fwrite(buffer, size, 1, file) == 1);
      left -= size;
    }
    for (int64_t i = 0; i < padding; ++i) fputc(piece->type >= STEP5_I64 ? 0xFF : 0, file);
  }
}

/* Writes the header's entries if `offset` is given, and else the data. The widest types go first,
 * which keeps every tensor aligned. */
static inline void step5_write_tensors_(step5_writer* writer, FILE* file, int64_t* offset) {
  for (int size = 8; size >= 1; size /= 2) {
    for (size_t begin = 0, end = 0; begin < writer->count; begin = end) {
      step5_piece_ whole;
      end = step5_join_(writer, begin, &whole);
      if (writer->error[0]) return;
      const int has_data = step5_size_(whole.type) == size;
      const int has_positions = size == 8 && whole.kind >= STEP5_ROWS_;
      if (offset) {
        if (has_data) step5_describe_(file, &whole, "", offset);
        whole.type = STEP5_I64;
        whole.axes = 1;
        if (has_positions) step5_describe_(file, &whole, ".positions", offset);
        continue;
      }
      for (size_t i = begin; has_data && i < end; ++i) {
        step5_copy_(writer, file, &writer->pieces[i], whole.shape[2]);
      }
      for (size_t i = begin; has_positions && i < end; ++i) {
        for (int64_t row = 0; row < writer->pieces[i].shape[0]; ++row) {
          const int64_t position = writer->pieces[i].first + row;
          fwrite(&position, sizeof position, 1, file);
        }
      }
    }
  }
}

static inline void step5_write_file_(step5_writer* writer, FILE* file) {
  int64_t header_bytes = 0, offset = 0;
  if (writer->count > 0) qsort(writer->pieces, writer->count, sizeof(step5_piece_), step5_compare_);
  fwrite(&header_bytes, sizeof header_bytes, 1, file);
  fputs("{\"__metadata__\":{\"writer\":\"step5_trace.h\"}", file);
  step5_write_tensors_(writer, file, &offset);
  fputc('}', file);
  for (header_bytes = ftell(file) - 8; header_bytes % 8 != 0; ++header_bytes) fputc(' ', file);
  step5_write_tensors_(writer, file, NULL);
  step5_check_io_(writer, fseek(file, 0, SEEK_SET) == 0);
  fwrite(&header_bytes, sizeof header_bytes, 1, file);
  step5_check_io_(writer, !ferror(file));
}

static inline int step5_commit(step5_writer* writer) {
  if (!writer->spool) step5_fail_(writer, "step5_commit", "the writer is not open");
  if (!writer->error[0]) {
    FILE* file = fflush(writer->spool) == 0 ? fopen(writer->partial_path, "wb") : NULL;
    step5_check_io_(writer, file != NULL);
    if (file) {
      step5_write_file_(writer, file);
      step5_check_io_(writer, fclose(file) == 0);
      if (!writer->error[0]) step5_check_io_(writer, !rename(writer->partial_path, writer->path));
      if (writer->error[0]) remove(writer->partial_path);
    }
  }
  step5_discard(writer);
  return writer->error[0] ? -1 : 0;
}

static inline void step5_discard(step5_writer* writer) {
  if (writer->spool) {
    fclose(writer->spool);
    remove(writer->spool_path); /* where an open file cannot be removed */
  }
  free(writer->path);
  free(writer->partial_path);
  free(writer->spool_path);
  free(writer->pieces);
  writer->path = writer->partial_path = writer->spool_path = NULL;
  writer->spool = NULL;
  writer->pieces = NULL;
  writer->count = writer->capacity = 0;
}

/* NOLINTEND(modernize-*) */

#endif /* STEP5_TRACE_H */
