//! From the parsed command line to the command that carries it out.

use clap::CommandFactory;

use crate::cli::{Cli, Command};
use crate::commands::*;
use crate::context::Context;
use crate::failure::Result;

pub fn dispatch(Cli { pool, json, command }: Cli) -> Result<u8> {
    let in_pool = |command: &dyn Fn(&Context) -> Result<u8>| {
        let context = Context::find(pool.clone(), json)?;
        let outcome = command(&context);
        crate::tend::afterwards(&context);
        outcome
    };
    let on_hosts = |name: &str, command: &dyn Fn(&Context) -> Result<u8>| {
        let refusal = || crate::slurm::refuse(name, "Slurm picks the cards, and has reservations of its own");
        in_pool(&|context| if context.is_slurm() { Err(refusal()) } else { command(context) })
    };
    match &command {
        Command::Init(args) => init::run(args, json),
        Command::Completions(args) => completions::run(args),
        Command::Reference(args) => reference::run(Cli::command(), args),
        Command::Submit(args) => in_pool(&|context| submit::run(context, args)),
        Command::Run(args) => in_pool(&|context| run::run(context, args)),
        Command::Batch(args) => in_pool(&|context| batch::run(context, args)),
        Command::Harvest(args) => in_pool(&|context| harvest::run(context, args)),
        Command::Results(args) => in_pool(&|context| results::run(context, args)),
        Command::Ls(args) => in_pool(&|context| ls::run(context, args)),
        Command::Show(args) => in_pool(&|context| show::run(context, args)),
        Command::Logs(args) => in_pool(&|context| logs::run(context, args)),
        Command::Wait(args) => in_pool(&|context| wait::run(context, args)),
        Command::Cancel(args) => in_pool(&|context| cancel::run(context, args)),
        Command::Retry(args) => in_pool(&|context| retry::run(context, args)),
        Command::Hold(args) => in_pool(&|context| reorder::hold(context, args)),
        Command::Release(args) => in_pool(&|context| reorder::release(context, args)),
        Command::Priority(args) => in_pool(&|context| reorder::priority(context, args)),
        Command::Prune(args) => in_pool(&|context| prune::run(context, args)),
        Command::OnEnd => Ok(gpudibs_remote::on_end::main().is_err().into()),
        Command::Gpus(args) => in_pool(&|context| gpus::run(context, args)),
        Command::Top(args) => in_pool(&|context| top::run(context, args)),
        Command::Usage(args) => in_pool(&|context| usage::run(context, args)),
        Command::Shell(args) => in_pool(&|context| shell::run(context, &args.job)),
        Command::Advise(args) => on_hosts("advise", &|context| advise::run(context, args)),
        Command::Book(args) => on_hosts("book", &|context| book::run(context, args)),
        Command::Bookings(args) => on_hosts("bookings", &|context| bookings::run(context, args)),
        Command::Unbook(args) => on_hosts("unbook", &|context| bookings::unbook(context, args)),
        Command::Doctor(args) => in_pool(&|context| doctor::run(context, args)),
        Command::Locks => in_pool(&locks::run),
        Command::CleanLocks(args) => in_pool(&|context| clean_locks::run(context, args)),
        Command::Runner { host } => {
            gpudibs_remote::sys::close_inherited();
            crate::unshared::runner::run(&pool.unwrap_or_default(), host).map(|()| 0)
        }
        Command::SlurmSender => {
            gpudibs_remote::sys::close_inherited();
            in_pool(&crate::slurm::sender::run)
        }
        Command::Tend(args) => {
            gpudibs_remote::sys::close_inherited();
            in_pool(&|context| tend::run(context, args))
        }
    }
}
