//! The `nodeplug` binary.

fn main() -> std::process::ExitCode {
    nodeplug::cli::main()
}
