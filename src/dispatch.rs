//! From the parsed command line to the command that carries it out.

use clap::CommandFactory;
use gpudibs_client::failure::Result;

use crate::cli::{Cli, Command};
use crate::commands::{prune, requeue, update, *};
use crate::session::Session;

pub fn dispatch(Cli { pool, json, command }: Cli) -> Result<u8> {
    let in_pool = |command: &dyn Fn(&Session) -> Result<u8>| {
        let session = Session::find(pool.clone(), json)?;
        let outcome = command(&session);
        session.recover_in_background();
        outcome
    };

    match &command {
        Command::Init(args) => init::run(args, json),
        Command::Schema(args) => schema::run(args),
        Command::Skill => skill::run(),
        Command::Trust(args) => trust::run(args, json),
        Command::Completions(args) => completions::run(args),
        Command::Reference(args) => reference::run(Cli::command(), args),
        Command::Submit(args) => in_pool(&|session| submit::run(session, args)),
        Command::Run(args) => in_pool(&|session| run::run(session, args)),
        Command::Batch(args) => in_pool(&|session| batch::run(session, args)),
        Command::Harvest(args) => in_pool(&|session| harvest::run(session, args)),
        Command::Results(args) => in_pool(&|session| results::run(session, args)),
        Command::Ls(args) => in_pool(&|session| ls::run(session, args)),
        Command::Show(args) => in_pool(&|session| show::run(session, args)),
        Command::Logs(args) => in_pool(&|session| logs::run(session, args)),
        Command::Wait(args) => in_pool(&|session| wait::run(session, args)),
        Command::Events(args) => in_pool(&|session| events::run(session, args)),
        Command::Cancel(args) => in_pool(&|session| cancel::run(session, args)),
        Command::Retry(args) => in_pool(&|session| retry::run(session, args)),
        Command::Requeue(args) if args.jobs.is_empty() => requeue::run_inside_a_job(json),
        Command::Requeue(args) => in_pool(&|session| requeue::run(session, args)),
        Command::Update(args) => in_pool(&|session| update::run(session, args)),
        Command::Hold(args) => in_pool(&|session| reorder::hold(session, args)),
        Command::Release(args) => in_pool(&|session| reorder::release(session, args)),
        Command::Priority(args) => in_pool(&|session| reorder::priority(session, args)),
        Command::Prune(args) => in_pool(&|session| prune::run(session, args)),

        Command::Gpus(args) => in_pool(&|session| gpus::run(session, args)),
        Command::Top(args) => in_pool(&|session| top::run(session, args)),
        Command::Usage(args) => in_pool(&|session| usage::run(session, args)),
        Command::Shell(args) => in_pool(&|session| shell::run(session, &args.run)),
        Command::Exec(args) => in_pool(&|session| exec::run(session, args)),
        Command::Forward(args) => in_pool(&|session| forward::run(session, args)),
        Command::Advise(args) => in_pool(&|session| advise::run(session, args)),
        Command::Book(args) => in_pool(&|session| book::run(session, args)),
        Command::Bookings(args) => in_pool(&|session| bookings::run(session, args)),
        Command::Unbook(args) => in_pool(&|session| bookings::unbook(session, args)),
        Command::Doctor(args) => in_pool(&|session| doctor::run(session, args)),
        Command::Locks => in_pool(&locks::run),
        Command::CleanLocks(args) => in_pool(&|session| clean_locks::run(session, args)),
        Command::Autostart(args) => in_pool(&|session| autostart::run(session, args)),
        Command::EndRest(args) => in_pool(&|session| end_rest::run(session, args)),
        Command::KeepInput => in_pool(&keep_input::run),
        Command::Background(args) => background::run(&pool.unwrap_or_default(), args),
    }
}
