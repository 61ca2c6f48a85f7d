#include "capture.h"

#include "driver.h"

namespace sglang::launcher {

PyObject* captured_nodes(PyObject*, PyObject* handle) {
  return guarded([&] {
    const auto stream = reinterpret_cast<CUstream>(to_int(handle));
    CUstreamCaptureStatus status;
    CUgraph graph;
    const CUresult result =
        driver().cuStreamGetCaptureInfo_v2(stream, &status, nullptr, &graph, nullptr, nullptr);
    if (result != CUDA_SUCCESS || status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return share(Py_None);
    size_t count;
    check(driver().cuGraphGetNodes(graph, nullptr, &count), "cuGraphGetNodes");
    return own(PyLong_FromSize_t(count));
  });
}

PyObject* restart_capture(PyObject*, PyObject* handle) {
  return guarded([&] {
    const auto stream = reinterpret_cast<CUstream>(to_int(handle));
    const Driver& cuda = driver();
    CUgraph graph = nullptr;
    // Ending an invalidated capture fails, but still ends it.
    if (cuda.cuStreamEndCapture(stream, &graph) == CUDA_SUCCESS && graph)
      cuda.cuGraphDestroy(graph);
    check(cuda.cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL),
          "cuStreamBeginCapture");
    return share(Py_None);
  });
}

}  // namespace sglang::launcher
