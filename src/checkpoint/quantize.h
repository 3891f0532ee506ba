#pragma once

#include "checkpoint/format.h"
#include "checkpoint/matrix.h"
#include "checkpoint/weight_source.h"

namespace moerun {

// A view that quantizes rows as they are read, to one of quantized_formats(). Returns `source`
// itself if it is quantized already, or if the group does not divide its width. Reading a value
// that is not finite throws an Error that names the matrix.
MatrixPtr quantized_matrix(MatrixPtr source, Format format);

// The format of a matrix in a model that is quantized to `format`: a router keeps 8 bits, since
// its rounding changes which experts run.
constexpr Format format_for_role(Role role, Format format) {
  return role == Role::router && format.encoding != Encoding::floats ? Format::affine(8) : format;
}

class Conversion;

// Quantizes the float matrices of another source, which must outlive it.
class QuantizedWeights final : public WeightSource {
 public:
  // What it serves is also added to `conversion`, if there is one.
  QuantizedWeights(WeightSource& source, Format format, Conversion* conversion = nullptr)
      : source_(source), format_(format), conversion_(conversion) {}

  Linear linear(const LinearRequest& request) override;
  std::vector<float> vector(const VectorRequest& request) override;
  void skip(const std::string& module) override { source_.skip(module); }

 private:
  WeightSource& source_;
  Format format_;
  Conversion* conversion_;
};

}  // namespace moerun
