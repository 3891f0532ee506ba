#pragma once

#include "checkpoint/format.h"
#include "checkpoint/matrix.h"
#include "checkpoint/quantization.h"
#include "checkpoint/weight_source.h"

namespace moerun {

// A view that quantizes rows as they are read, to one of quantized_formats(). Returns `source`
// itself if it is quantized already, or if the group does not divide its width. Reading a value
// that is not finite throws an Error that names the matrix.
MatrixPtr quantized_matrix(MatrixPtr source, Format format);

class Conversion;

// Quantizes the float matrices of another source, which must outlive it.
class QuantizedWeights final : public WeightSource {
 public:
  // What it serves is also added to `conversion`, if there is one.
  QuantizedWeights(WeightSource& source, Quantization quantization,
                   Conversion* conversion = nullptr)
      : source_(source), quantization_(quantization), conversion_(conversion) {}

  Linear linear(const LinearRequest& request) override;
  std::vector<float> vector(const VectorRequest& request) override;
  std::vector<std::int64_t> integers(const IntegerRequest& request) override;
  void skip(const std::string& module) override { source_.skip(module); }
  [[nodiscard]] StoredOrder order() const override { return source_.order(); }

 private:
  WeightSource& source_;
  Quantization quantization_;
  Conversion* conversion_;
};

}  // namespace moerun
