PROTOS := ../../protos
STUBS := build/demask/v1/inference.pb.cc build/demask/v1/inference.grpc.pb.cc

build/stream: stream.cc $(PROTOS)/demask/v1/inference.proto
	mkdir -p build
	protoc -I $(PROTOS) --cpp_out=build --grpc_out=build \
		--plugin=protoc-gen-grpc="$$(command -v grpc_cpp_plugin)" demask/v1/inference.proto
	$(CXX) -std=c++17 -I build $(CXXFLAGS) stream.cc $(STUBS) $$(pkg-config --cflags --libs grpc++ protobuf) -o $@
