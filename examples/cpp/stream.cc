// Streams one answer.

#include <grpcpp/grpcpp.h>

#include <chrono>
#include <cstdlib>
#include <iostream>
#include <string>

#include "demask/v1/inference.grpc.pb.h"

namespace v1 = demask::v1;

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "Usage: stream HOST:PORT PROMPT\n";
    return 2;
  }
  auto stub = v1::Inference::NewStub(grpc::CreateChannel(argv[1], grpc::InsecureChannelCredentials()));

  v1::GenerateRequest request;
  v1::Message* turn = request.mutable_chat()->add_messages();
  turn->set_role("user");
  turn->set_content(argv[2]);
  request.set_max_tokens(128);

  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(60));
  if (const char* key = std::getenv("DEMASK_API_KEY")) {
    context.AddMetadata("authorization", std::string("Bearer ") + key);
  }

  auto stream = stub->GenerateStream(&context, request);
  for (v1::GenerateStreamResponse event; stream->Read(&event);) {
    if (event.has_commit()) {
      std::cout << event.commit().text() << std::flush;
    } else if (event.has_ending()) {
      const v1::Ending& ending = event.ending();
      std::cout << std::endl;
      std::cerr << ending.usage().completion_tokens() << " tokens in " << ending.stats().steps() << " steps\n";
    }
  }
  // Read() is false after a failure too: only the status tells a whole answer from part of one.
  if (grpc::Status status = stream->Finish(); !status.ok()) {
    std::cerr << "Error: " << status.error_code() << " " << status.error_message() << "\n";
    return 1;
  }
}
