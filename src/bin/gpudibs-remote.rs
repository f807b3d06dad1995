//! The helper that runs on GPU hosts. It is built here so that one install gives both programs.

fn main() -> std::process::ExitCode {
    gpudibs_remote::main()
}
