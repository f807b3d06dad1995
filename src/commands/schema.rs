//! `gpudibs schema`

use std::collections::BTreeMap;

use clap::builder::PossibleValuesParser;
use gpudibs_client::backend::CleanReport;
use gpudibs_client::defaults::TrustReport;
use gpudibs_client::failure::{ErrorObject, Result};
use gpudibs_client::file_schemas;
use gpudibs_client::job::{JobList, JobObject};
use gpudibs_client::prune::PruneReport;
use gpudibs_policy::ProbeReport;
use gpudibs_pool::Settings;
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, schema_for};

use super::{
    advise, autostart, batch, bookings, doctor, dry_run, end_rest, forward, gpus, harvest, init, locks, ls,
    results, usage,
};
use crate::output;

type MakeSchema = fn() -> Schema;

/// An object that only one command prints has that command's name.
const SCHEMAS: [(&str, MakeSchema); 28] = [
    ("job", printed::<JobObject>),
    ("jobs", printed::<JobList>),
    ("error", printed::<ErrorObject>),
    ("ls", printed::<ls::Listing>),
    ("dry-run", printed::<dry_run::DryRunObject>),
    ("batch-dry-run", printed::<batch::BatchDryRunObject>),
    ("batch-check", printed::<batch::CheckObject>),
    ("results", printed::<results::ResultsObject>),
    ("harvest", printed::<harvest::HarvestList>),
    ("forward", printed::<forward::ForwardList>),
    ("gpus", printed::<gpus::HostList>),
    ("usage", printed::<usage::UsageObject>),
    ("advise", printed::<advise::AdviceObject>),
    ("book", printed::<bookings::BookingObject>),
    ("bookings", printed::<bookings::BookingList>),
    ("init", printed::<init::InitObject>),
    ("doctor", printed::<doctor::DoctorObject>),
    ("locks", printed::<locks::LockList>),
    ("clean-locks", printed::<CleanReport>),
    ("end-rest", printed::<end_rest::RestList>),
    ("autostart", printed::<autostart::AutostartList>),
    ("prune", printed::<PruneReport>),
    ("trust", printed::<TrustReport>),
    ("probe", || schema_for!(ProbeReport)),
    ("pool.toml", Settings::schema),
    ("config.toml", || file_schemas::of_defaults(true)),
    ("gpudibs.toml", || file_schemas::of_defaults(false)),
    ("job-file", file_schemas::of_job_file),
];

#[derive(clap::Args)]
pub struct Args {
    /// An object or a settings file [default: all, each under its name]
    #[arg(value_parser = PossibleValuesParser::new(SCHEMAS.map(|(name, _)| name)))]
    name: Option<String>,
}

pub fn run(args: &Args) -> Result<u8> {
    let named = |(name, make): &(&'static str, MakeSchema)| {
        let mut schema = make();
        schema.insert("$schema".into(), SchemaSettings::draft2020_12().meta_schema.into());
        schema.insert("title".into(), (*name).into());
        (*name, schema)
    };
    match SCHEMAS.iter().find(|(name, _)| args.name.as_deref() == Some(name)) {
        Some(entry) => output::json(&named(entry).1),
        None => output::json(&BTreeMap::from_iter(SCHEMAS.iter().map(named))),
    }
    .map(|()| 0)
}

fn printed<T: JsonSchema>() -> Schema {
    SchemaSettings::draft2020_12().for_serialize().into_generator().into_root_schema_for::<T>()
}
