"""The table form of each result."""

from collections import Counter

from pipeline.cli.terminal import say, say_wrapped, table
from pipeline.model.base import Json, Printable, plural, some
from pipeline.model.pauses import describe_pause
from pipeline.model.quantity import format_resource, format_worth
from pipeline.model.times import SECOND, format_duration

_MOST_ROWS = 40


def _age(seconds: float | None) -> str | None:
    return None if seconds is None else format_duration(int(seconds * SECOND))


def _kept_nodes(pools: list[Json]) -> None:
    nodes: dict[str, list[str]] = {}
    for entry in (entry for pool in pools for entry in pool["kept"] if entry["code"] != "not_due"):
        nodes.setdefault(entry["reason"], []).append(entry["node"])
    if nodes:
        say()
        table(("EMPTY NODES", "STAY BECAUSE"), [(some(names), why) for why, names in list(nodes.items())[:_MOST_ROWS]])


def plan(document: Json) -> None:
    say(f"{document['cluster']} at {document['now']}")
    if document["pools"]:
        rows = [
            (
                p["pool"],
                p["mode"],
                p["action"],
                p["current"],
                p["target"],
                len(p["idle"]),
                p["reason"] + (f"; held: {p['hold']['reason']}" if p["hold"] and p["action"] != "hold" else ""),
            )
            for p in document["pools"]
        ]
        table(("POOL", "MODE", "ACTION", "CURRENT", "TARGET", "IDLE", "WHY"), rows)
    else:
        say("No pool is known: set pool_label in a config, or let fleetscale init write one.")
    _kept_nodes(document["pools"])
    groups: dict[tuple[str, str], list[str]] = {}
    for pod in document["pods"]:
        groups.setdefault((pod["verdict"], pod["reason"]), []).append(pod["pod"])
    if groups:
        say()
        largest = sorted(groups.items(), key=lambda entry: -len(entry[1]))[:_MOST_ROWS]
        table(("PODS", "VERDICT", "WHY"), [(some(pods, 1), verdict, reason) for (verdict, reason), pods in largest])
        if len(groups) > _MOST_ROWS:
            say(f"and {len(groups) - _MOST_ROWS} more groups; -o json lists every pod")
    for note in document["notes"]:
        say(note)


def explanation(document: Json) -> None:
    stale = f"; STALE: {document['stale']}" if document["stale"] else ""
    age = f" ({_age(document['age_seconds'])} old)" if document["age_seconds"] >= 0 else ""
    say(f"{document['cluster']}, as of {document['as_of']}{age}{stale}")
    if document["note"]:
        say_wrapped(document["note"])
    for problem in document.get("problems", ()):
        say_wrapped(problem["reason"], "PROBLEM: ")
    items = document["items"][:_MOST_ROWS]
    if not items:
        say("Nothing is pending." if not document["subject"] else f"{document['subject']} is not pending.")
        return
    for item in items:
        facts = [plural(item["count"], "pod")] * bool(item["count"]) + [f"waiting {_age(item['waited_seconds'])}"] * (
            item["since"] is not None
        )
        say(f"{item['subject']}: {item['verdict']} ({', '.join(facts) or 'no pods'})")
        say_wrapped(item["cause"], "    ")
        for line in item["details"] if document["subject"] else ():
            if line != item["cause"]:
                say_wrapped(line, "    - ")
    if omitted := document["omitted"] + len(document["items"]) - len(items):
        say(f"and {omitted} more; narrow it with -n or KIND/NAME")
    say("What would help:")
    for entry in document["help"][:_MOST_ROWS]:
        say_wrapped(f"{entry['what']} ({some([subject.partition('/')[2] for subject in entry['for']])})", "  - ")


def _amount(figures: Json) -> str:
    return format_worth(figures["cpus"], figures["monthly"])


def _worth(figures: Json) -> str:
    return f"{plural(figures['nodes'], 'node')}, {_amount(figures)}"


def savings(document: Json) -> None:
    say(f"{document['cluster']}, as of {document['as_of']}: {_worth(document['now'])}")
    if changed := [pool for pool in document["pools"] if pool["go"] or pool["buy"]]:
        go, buy = sum(len(pool["go"]) for pool in changed), sum(pool["buy"] for pool in changed)
        instead = f" for {buy} cheaper" if buy else ""
        moves = plural(document["moves"], "pod")
        say(f"{plural(go, 'node')} could go{instead}. That saves {_amount(document['saving'])}, and moves {moves}.")
        rows = [
            (p["pool"], p["now"]["nodes"], len(p["go"]), p["buy"], p["moves"], _amount(p["saving"]), some(p["go"]))
            for p in changed
        ]
        table(("POOL", "NODES", "GO", "COME", "MOVES", "SAVES", "NODES THAT GO"), rows)
    else:
        say("No node could go.")
    if document["blockers"]:
        say("What blocks more:")
    for blocker in document["blockers"][:_MOST_ROWS]:
        say_wrapped(f"{blocker['reason']}: {_worth(blocker)} ({some(blocker['names'])})", "  - ")
    if changed and document["saving"]["monthly"] is None:
        say("To see money, and cheaper replacements, give each pool a price in a config.")
    for note in document["notes"]:
        say_wrapped(note)


def status(document: Json) -> None:
    rows: list[tuple[object, ...]] = []
    for cluster in document["clusters"]:
        lead = (
            cluster["cluster"],
            cluster["trouble"] or "ok",
            _age(cluster["age_seconds"]),
            cluster["watcher_version"] or None,
            {True: "yes", False: "unsigned", None: None}[cluster.get("signed")],
            *(
                sum(own["count"] for own in cluster["pending"] if (own["verdict"] == "queued") == jobs)
                for jobs in (False, True)
            ),
        )
        for pool in cluster["pools"] or [{}]:
            rows.append((*lead, *map(pool.get, ("pool", "mode", "current", "target", "code"))))
    table(
        (
            "CLUSTER",
            "STATE",
            "AGE",
            "WATCHER",
            "SIGNED",
            "PENDING",
            "QUEUED",
            "POOL",
            "MODE",
            "CURRENT",
            "TARGET",
            "CODE",
        ),
        rows,
    )
    for cluster in document["clusters"]:
        if cluster.get("trouble_detail"):
            say_wrapped(cluster["trouble_detail"], f"{cluster['cluster']}: ", "    ")
        for pool in (pool for pool in cluster["pools"] if pool.get("pause")):
            say_wrapped(f"{pool['pool']} is {describe_pause(pool['pause'])}", f"{cluster['cluster']}: ", "    ")
        for problem in cluster.get("problems", ()):
            say_wrapped(problem["reason"], f"{cluster['cluster']}: ", "    ")
        if cluster.get("draining"):
            say(f"{cluster['cluster']}: {plural(cluster['draining'], 'node')} being emptied")
        elif (saving := cluster.get("saving")) and (saving["monthly"] or saving["cpus"]):
            say(f"{cluster['cluster']}: could save {_amount(saving)}; see fleetscale savings")


def _pairs(mapping: Json) -> str:
    return ", ".join(f"{key}={'none' if value is None else value}" for key, value in mapping.items())


def past_decision(document: Json) -> None:
    decision, template = document["decision"], document["template"]
    say_wrapped(event_line(decision))
    say(f"Config {decision['config']}; limits: {_pairs(document['limits'])}")
    for group in decision["groups"]:
        requests = ", ".join(format_resource(*entry) for entry in group["requests"].items() if entry[0] != "pods")
        say_wrapped(
            (
                f"{group['count']} of {group['owner']}, {group['verdict']}, each "
                f"{requests or 'requesting nothing'}: {some(group['pods'])}"
            ),
            "Pods: ",
        )
    states = Counter(node["state"] for node in document["nodes"])
    say_wrapped(f"{_pairs(states) or 'none'}: {some([node['name'] for node in document['nodes']], 12)}", "Nodes: ")
    if template:
        say_wrapped(
            (
                f"from {template['from']}; after DaemonSets {_pairs(template['after_daemonsets'])}; zones "
                f"{', '.join(template['zones']) or 'none'}; taints {', '.join(template['taints']) or 'none'}"
            ),
            "Template: ",
        )
    for other in document["other_pools"]:
        say_wrapped(f"for {other['owner']}: {other['why_not']}", f"Not {other['pool']} ", "    ")
    for result in document["results"]:
        say_wrapped(f"{result['outcome']}: {result['reason']}", "Result: ")


def comparison(document: Json) -> None:
    fields = (
        "cluster",
        "pool",
        "start",
        "peak_target",
        "peak_nodes",
        "asked",
        "came",
        "came_unasked",
        "never_came",
        "median_lead_seconds",
        "idle_node_hours",
        "idle_cost",
        "saved_node_hours",
        "saved_cost",
    )
    headers = (
        "CLUSTER",
        "POOL",
        "START",
        "OUR-PEAK",
        "REAL-PEAK",
        "ASKED",
        "CAME",
        "UNASKED",
        "NEVER-CAME",
        "EARLIER(s)",
        "IDLE-HOURS",
        "IDLE-COST",
        "SAVED-HOURS",
        "SAVED-COST",
    )
    table(headers, [[pool[field] for field in fields] for pool in document["pools"]])
    say("UNASKED nodes came though fleetscale did not want them. NEVER-CAME ones it wanted, and nobody added.")
    say(f"Pods called unfixable that later bound: {len(document['unfixable_but_bound']) or 'none'}")
    for pod in document["unfixable_but_bound"]:
        say_wrapped(f"{pod['cluster']} {pod['pod']}, bound at {pod['bound_at']}; we said: {pod['reason']}", "  - ")


def what_if_row(row: Json) -> None:
    sides = [
        f"{side['action']} {side['current']} -> {side['target']} ({side['code']})" if side else "no such pool"
        for side in (row["recorded"], row["other"])
    ]
    say(f"{row['ts']}  {row['cluster']}  {row['pool']:<12} recorded: {sides[0]:<36} other: {sides[1]}")


def what_if_totals(document: Json) -> None:
    rows = [
        (
            row["cluster"],
            row["pool"],
            *(row[side][name] for name in ("node_hours", "cost") for side in ("recorded", "other")),
        )
        for row in document["totals"]
    ]
    known = ([row[column] for row in rows if row[column] is not None] for column in range(2, 6))
    sums = [round(sum(values), 4) if values else None for values in known]
    table(("CLUSTER", "POOL", "NODE-HOURS", "OTHER-NODE-HOURS", "COST", "OTHER-COST"), [*rows, ("in all", "", *sums)])


def event_text(event: Printable) -> str:
    kind = event["kind"]
    if kind == "decision":
        size = (
            f"{event['current']} -> {event['target']}"
            if event["target"] != event["current"]
            else f"at {event['current']}"
        )
        return (
            f"{event['pool']}: {event['action']} "
            f"{size}{'' if event['mode'] == 'live' else ' (' + event['mode'] + ')'}: "
            f"{event['reason']}"
        )
    if kind == "diagnosis":
        if event["ended"]:
            return f"{event['subject']}: {event['ended']} after {_age(event['waited_seconds'] or 0)}"
        return f"{event['subject']}: " + (
            f"{event['verdict'] or event['code']}: {event['reason']}"
            if event["pending"]
            else event["workload"]["phase"]
        )
    if kind == "admission":
        return f"{event['subject']}: check {event['check']} is {event['state']}: {event['reason']}"
    if kind == "gang":
        return f"{event['subject']}: {event['state'].replace('_', ' ')}: {event['reason']}"
    if kind == "node":
        return f"node/{event['node']}: {event['change']}"
    if kind == "usage":
        who = event["namespace"] or "nobody"
        return f"{event['pool'] or 'no pool'}: {who} requested {event['node_hours']:.2f} node-hours"
    if kind == "drain":
        return f"{event['action']}: {event['reason']}"
    if kind == "config":
        return f"config {event['revision']}: {some(event['changed']) or 'loaded'}" + (
            f" (by {event['by']})" if event["by"] else ""
        )
    return f"{event.get('outcome', 'rejected')}: {event['reason']}"


def event_line(event: Printable) -> str:
    return f"{event['ts'][:19]}Z {event['cluster']} {event_text(event)}"
