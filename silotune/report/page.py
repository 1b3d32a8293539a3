"""The page around the sections. The template is here because Flower's bundle carries only Python files."""

from collections.abc import Sequence
from dataclasses import dataclass

import jinja2

from silotune.report.charts import Chart
from silotune.report.tables import Table


@dataclass(frozen=True)
class Section:
    title: str
    facts: Sequence[tuple[str, str | list[str]]] = ()
    """Terms, each with a paragraph or a list."""
    charts: Sequence[Chart] = ()
    tables: Sequence[Table] = ()
    warning: str = ""
    lead: str = ""
    points: Sequence[str] = ()


_TEMPLATE = """\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="generator" content="Silotune report, format 1">
<link rel="icon" href="data:,">
<title>{{ title }}</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1b1b1b; background: #fff; margin: 2rem auto; padding: 0 1rem;
       max-width: 60rem; overflow-wrap: break-word }
h1 { font-size: 1.6em; margin: 0 }
h2 { font-size: 1.2em; margin: 1.6em 0 .6em; padding-bottom: .2em; border-bottom: 2px solid #0072b2;
     break-after: avoid }
.subtitle, .note { color: #555; margin: .3em 0 }
.note { font-size: .85em; break-before: avoid }
.lead { font-size: 1.2em; font-weight: 600; margin: .6em 0 .8em }
.warning { border: 2px solid #d55e00; padding: .6em .9em; font-weight: 600 }
dl { display: grid; grid-template-columns: 9.5em minmax(0, 1fr); gap: .45em 1em; margin: 0 }
dt, figcaption, caption { font-weight: 600; text-align: left }
dd, dd ul { margin: 0 }
ul { padding-left: 1.1em }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(20rem, 100%), 1fr)); gap: 1em }
figure { margin: .6em 0; break-inside: avoid }
img { width: 100% }
.table { overflow-x: auto; margin: 1.1em 0 }
table { border-collapse: collapse; min-width: 60%; font-size: .9em; font-variant-numeric: tabular-nums }
caption { font-size: 1.11em; padding-bottom: .3em; break-after: avoid }
th, td { padding: .25em 1.1em .25em 0; text-align: left; border-bottom: 1px solid #ddd; vertical-align: top }
thead th { border-color: #777 }
tbody th { font-weight: 400; white-space: pre-wrap; overflow-wrap: anywhere; min-width: 7em }
tr { break-inside: avoid }
@media (max-width: 36rem) { dl { display: block } dd { margin-bottom: .6em } }
@page { margin: 16mm }
@media print {
  body { margin: 0; padding: 0; font-size: 9.5pt; max-width: none }
  .table { overflow: visible; break-inside: avoid }
  th, td { padding-right: .6em; overflow-wrap: anywhere }
  .charts { grid-template-columns: 1fr 1fr }
}
</style>
</head>
<body>
<h1>{{ title }}</h1>
<p class="subtitle">{{ subtitle }}</p>
{% for section in sections if section.facts or section.charts or section.tables or section.points %}
<section>
<h2>{{ section.title }}</h2>
{% if section.lead %}<p class="lead">{{ section.lead }}</p>{% endif %}
{% if section.warning %}<p class="warning">{{ section.warning }}</p>{% endif %}
{% if section.points %}<ul>{% for point in section.points %}<li>{{ point }}</li>{% endfor %}</ul>{% endif %}
{% if section.facts %}
<dl>
{% for term, text in section.facts %}
<dt>{{ term }}</dt>
{% if text is string or text | length == 1 %}
<dd>{{ text if text is string else text[0] }}</dd>
{% else %}
<dd><ul>{% for item in text %}<li>{{ item }}</li>{% endfor %}</ul></dd>
{% endif %}
{% endfor %}
</dl>
{% endif %}
<div class="charts">
{% for chart in section.charts %}
<figure>
<figcaption>{{ chart.title }}</figcaption>
<img alt="Chart: {{ chart.title }}" src="{{ chart.source }}">
{% if chart.note %}<p class="note">{{ chart.note }}</p>{% endif %}
</figure>
{% endfor %}
</div>
{% for table in section.tables if table.rows %}
<div class="table">
<table>
{% if table.title %}<caption>{{ table.title }}</caption>{% endif %}
<thead><tr>{% for cell in table.header %}<th scope="col">{{ cell }}</th>{% endfor %}</tr></thead>
<tbody>
{% for row in table.rows %}
<tr><th scope="row">{{ row[0] }}</th>{% for cell in row[1:] %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}
</tbody>
</table>
{% if table.note %}<p class="note">{{ table.note }}</p>{% endif %}
</div>
{% endfor %}
</section>
{% endfor %}
</body>
</html>
"""


def page(title: str, subtitle: str, sections: Sequence[Section]) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(_TEMPLATE).render(title=title, subtitle=subtitle, sections=sections)
