// Print the verdict of an exported model on each image, as `fairad predict` does.
//
// Build it against ONNX Runtime, and OpenCV for reading the files:
//   g++ -std=c++17 predict.cpp -o predict -I/usr/include/opencv4 -lopencv_imgcodecs -lopencv_imgproc -lopencv_core
//       -I$ONNXRUNTIME_ROOT/include -I$ONNXRUNTIME_ROOT/include/onnxruntime/core/session
//       -L$ONNXRUNTIME_ROOT/lib -Wl,-rpath,$ONNXRUNTIME_ROOT/lib -lonnxruntime
// Run it:
//   ./predict model/model.onnx IMAGE...
// The exit status is 0 if every image is normal, 1 if one is anomalous or invalid, and 2 after an error.

#include <onnxruntime_cxx_api.h>

#include <filesystem>
#include <iomanip>
#include <iostream>
#include <opencv2/imgcodecs.hpp>
#include <opencv2/imgproc.hpp>
#include <stdexcept>
#include <string>

struct Prediction {
    std::string verdict;
    float score;
};

std::string get_metadata(const Ort::Session& session, const char* key) {
    Ort::AllocatorWithDefaultOptions allocator;
    auto value = session.GetModelMetadata().LookupCustomMetadataMapAllocated(key, allocator);
    if (!value) throw std::runtime_error(std::string("The model has no metadata key ") + key + ". Export it again.");
    return value.get();
}

// Return the upright image with three channels in RGB order. OpenCV decodes to BGR.
cv::Mat read_image(const std::string& file, int bit_depth) {
    cv::Mat image = cv::imread(file, cv::IMREAD_COLOR | cv::IMREAD_ANYDEPTH);
    if (image.empty()) throw std::runtime_error(file + " is not a readable image.");
    if (image.depth() != (bit_depth == 16 ? CV_16U : CV_8U)) {
        throw std::runtime_error(file + " does not have the model's bit_depth=" + std::to_string(bit_depth) + ".");
    }
    cv::cvtColor(image, image, cv::COLOR_BGR2RGB);
    return image;
}

// The rows of `image` must be contiguous. ONNX Runtime throws if a portable model takes another size.
Prediction predict_image(Ort::Session& session, cv::Mat image) {
    const auto input_type = session.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetElementType();
    if (input_type == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT) image.convertTo(image, CV_32F);  // portable and 16-bit
    const int64_t shape[] = {1, image.rows, image.cols, 3};
    const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
    auto input = Ort::Value::CreateTensor(memory, image.data, image.total() * image.elemSize(), shape, 4, input_type);

    const char* input_names[] = {"image"};
    const char* output_names[] = {"score", "is_anomalous", "is_valid"};
    auto outputs = session.Run(Ort::RunOptions(), input_names, &input, 1, output_names, 3);
    const float score = *outputs[0].GetTensorData<float>();
    const bool is_anomalous = *outputs[1].GetTensorData<bool>();
    const bool is_valid = *outputs[2].GetTensorData<bool>();
    return {!is_valid ? "invalid" : is_anomalous ? "anomalous" : "normal", score};
}

int main(int argc, char** argv) try {
    if (argc < 3) throw std::runtime_error("Usage: predict MODEL.onnx IMAGE...");
    Ort::Env environment(ORT_LOGGING_LEVEL_ERROR);
    Ort::Session session(environment, std::filesystem::path(argv[1]).c_str(), Ort::SessionOptions());
    for (const char* key : {"name", "version", "fit_id", "threshold"}) {
        const std::string value = get_metadata(session, key);
        std::cerr << key << ": " << value << '\n';
    }
    const int bit_depth = std::stoi(get_metadata(session, "bit_depth"));

    bool are_all_normal = true;
    for (int index = 2; index < argc; ++index) {
        const auto [verdict, score] = predict_image(session, read_image(argv[index], bit_depth));
        std::cout << verdict << '\t' << std::setprecision(9) << score << '\t' << argv[index] << '\n';
        are_all_normal &= verdict == "normal";
    }
    return are_all_normal ? 0 : 1;
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 2;
}
