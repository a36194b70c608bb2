<?xml version="1.0" encoding="utf-8"?>
<feed xmlns="http://www.w3.org/2005/Atom">
<id>urn:uuid:{{ state.id }}</id>
<title type="text">Findings on {{ state.source }}</title>
<updated>{{ moment(updated_at) }}</updated>
<author><name>grpo-replay</name></author>
<link rel="alternate" type="text/html" href="index.html"/>
{% for finding in entries %}
<entry>
<id>{{ state.guid(finding) }}</id>
<title type="text">{{ finding.title }}</title>
<published>{{ moment(finding.found_at) }}</published>
{% set withdrawn_at = finding.resolved_at if finding.kind.value == "mismatch" else none %}
<updated>{{ moment(withdrawn_at or finding.found_at) }}</updated>
<category term="{{ finding.kind.value }}"/>
<link rel="alternate" type="text/html" href="{{ finding.page }}.html"/>
<summary type="text">{% if withdrawn_at %}No longer holds, since {{ moment(withdrawn_at) }}. It was: {% endif %}{{ finding.details[:5] | join("; ") }}{% if finding.details | length > 5 %}; and more{% endif %}</summary>
</entry>
{% endfor %}
</feed>
