//! What the store's tables hold, and the changes to them.

use anyhow::{Context, Result};
use rusqlite::Connection;

/// The tables that hold a JSON record under each name.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Table {
    Grants,
    Objects,
    Mounts,
    Hooks,
    Claims,
    Cluster,
    Api,
    EngineVolumes,
    Queue,
    Cordons,
    Ended,
}

impl Table {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Grants => "grants",
            Self::Objects => "objects",
            Self::Mounts => "mounts",
            Self::Hooks => "hooks",
            Self::Claims => "claims",
            Self::Cluster => "cluster",
            Self::Api => "api",
            Self::EngineVolumes => "engine_volumes",
            Self::Queue => "queue",
            Self::Cordons => "cordons",
            Self::Ended => "ended",
        }
    }
}

/// What a store holds as it is opened.
pub struct Contents<'a>(pub(super) &'a Connection);

impl Contents<'_> {
    pub fn records<T>(&self, table: Table, parse: fn(&str) -> serde_json::Result<T>) -> Result<Vec<T>> {
        let parse_row = |(name, record): (String, String)| {
            parse(&record)
                .with_context(|| format!("the record {name:?} among the {} is not valid", table.name()))
        };
        self.rows(table)?.into_iter().map(parse_row).collect()
    }

    /// Pairs of name and record.
    pub fn rows(&self, table: Table) -> rusqlite::Result<Vec<(String, String)>> {
        let mut rows = self.0.prepare(&format!("SELECT name, record FROM {}", table.name()))?;
        rows.query_map([], |row| row.try_into())?.collect()
    }

    /// The random numbers of the latest commit and of the one before it.
    pub(super) fn commits(&self) -> rusqlite::Result<(i64, i64)> {
        self.0.query_row("SELECT latest, previous FROM commits", [], |row| row.try_into())
    }

    pub fn resources(&self) -> Result<Vec<String>> {
        let mut resources = self.0.prepare("SELECT name FROM resources UNION SELECT resource FROM holds")?;
        Ok(resources.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?)
    }
}

pub enum Change {
    /// `holds` are pairs of resource and device.
    SaveGrant {
        name: String,
        record: String,
        holds: Vec<(String, String)>,
    },
    /// `ended` is a name and a record for [`Table::Ended`].
    DeleteGrant {
        name: String,
        ended: Option<(String, String)>,
    },
    /// Sets or deletes each of the named records.
    Write(Table, Vec<(String, Option<String>)>),
    RememberResource(String),
    ForgetResource(String),
}

/// Makes the changes in one transaction, which gets this `number`.
pub(super) fn commit(store: &Connection, changes: &[&Change], number: i64) -> rusqlite::Result<()> {
    let transaction = store.unchecked_transaction()?;
    for change in changes {
        apply(store, change)?;
    }
    store.prepare_cached("UPDATE commits SET previous = latest, latest = ?")?.execute([number])?;
    transaction.commit()
}

fn apply(store: &Connection, change: &Change) -> rusqlite::Result<()> {
    match change {
        Change::SaveGrant { name, record, holds } => {
            set(store, Table::Grants, name, Some(record))?;
            execute(store, "DELETE FROM holds WHERE holder = ?", &[name])?;
            let sql = "INSERT INTO holds (resource, device, holder) VALUES (?, ?, ?)";
            holds.iter().try_for_each(|(resource, device)| execute(store, sql, &[resource, device, name]))
        }
        Change::DeleteGrant { name, ended } => {
            set(store, Table::Grants, name, None)?;
            ended.iter().try_for_each(|(id, record)| set(store, Table::Ended, id, Some(record)))
        }
        Change::Write(table, records) => {
            records.iter().try_for_each(|(name, record)| set(store, *table, name, record.as_deref()))
        }
        Change::RememberResource(name) => {
            execute(store, "INSERT OR IGNORE INTO resources (name) VALUES (?)", &[name])
        }
        Change::ForgetResource(name) => execute(store, "DELETE FROM resources WHERE name = ?", &[name]),
    }
}

/// Sets or deletes one record.
pub(super) fn set(
    store: &Connection,
    table: Table,
    name: &str,
    record: Option<&str>,
) -> rusqlite::Result<()> {
    let table = table.name();
    match record {
        Some(record) => {
            let sql =
                format!("INSERT INTO {table} VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET record = ?2");
            execute(store, &sql, &[name, record])
        }
        None => execute(store, &format!("DELETE FROM {table} WHERE name = ?"), &[name]),
    }
}

fn execute(store: &Connection, sql: &str, values: &[&str]) -> rusqlite::Result<()> {
    store.prepare_cached(sql)?.execute(rusqlite::params_from_iter(values)).map(drop)
}
